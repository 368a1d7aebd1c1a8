const { equal } = require("node:assert/strict");
const { median } = require("./code.js");

equal(median([3, 1, 2]), 2);
equal(median([10, 9, 100]), 10);
