exports.median = (numbers) => {
  const sorted = [...numbers].sort();
  return sorted[(sorted.length - 1) / 2];
};
