const { equal } = require("node:assert/strict");
const { isLeap } = require("./code.js");

equal(isLeap(2024), true);
equal(isLeap(1900), false);
equal(isLeap(2000), true);
