const { equal } = require("node:assert/strict");
const { slug } = require("./code.js");

equal(slug("Hello World"), "hello-world");
equal(slug("One more time"), "one-more-time");
