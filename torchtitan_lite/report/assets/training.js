// A test's training curves, compared with its references.

function trainingPanel(test, stepCount) {
  if (!test.steps.length) return null;
  const metrics = [...new Set(test.steps.flatMap((step) => Object.keys(step.metrics)))];
  const failed = (comparison) => test.checks.some((check) => check.name === comparison.check && check.passed === false);
  const comparisons = test.comparisons.toSorted((a, b) => failed(b) - failed(a));
  const content = el("div");
  const draw = (index) => fill(content, guarded(() => comparisonView(test, comparisons[index], index === 0 ? test.divergence?.step : null)));
  const picker = choices("Reference", comparisons.map((one) => `against ${one.reference}`), 0, draw);
  return [
    comparisons.length > 1 && [picker, el("p")],
    content,
    stepCount > test.steps.length && el("p.muted", `${test.steps.length} of ${plural(stepCount, "step")} are drawn; results.json has them all.`),
    details("Values by step", table([
      ["Step", "number.tight", (step) => step.step],
      ["Loss", "number", (step) => number(step.loss)],
      ["Gradient norm", "number", (step) => number(step.grad_norm)],
      ["Learning rate", "number", (step) => number(step.lr)],
      ...metrics.map((name) => [name, "number", (step) => number(step.metrics[name])]),
    ], test.steps, { limit: 50, tone: (step) => (step.step === test.divergence?.step ? "bad" : "") })),
  ];
}

function comparisonView(test, comparison, badStep) {
  const runs = [["this test", test.steps], [comparison?.reference, comparison?.steps ?? []]];
  const curves = el("div.charts",
    overlayChart("Loss", (step) => step.loss, ...runs, badStep),
    overlayChart("Gradient norm", (step) => step.grad_norm, ...runs, badStep));
  if (!comparison) return curves;
  const measured = comparison.series.filter((series) => series.errors.some((error) => error != null));
  const exact = measured.filter((series) => series.errors.every((error) => error === 0));
  const steps = test.steps.map((step) => step.step);
  const beyond = (row) => row.error == null || row.error > row.tolerance;
  const worst = comparison.worst_parameters.filter((row) => row.error !== 0);
  return [
    curves,
    measured.length > 0 && el("h3", `Relative error against ${comparison.reference}`),
    el("div.charts.small", measured.filter((series) => !exact.includes(series)).map((series) => errorChart(series, steps, test.divergence?.quantity === series.quantity ? badStep : null))),
    exact.length > 0 && el("p.muted", `No difference at any step: ${exact.map((series) => series.quantity).join(", ")}.`),
    worst.length > 0 && [el("h3", "Worst parameters"), table([
      ["Parameter", "mono", (row) => row.parameter],
      ["Error", "number", (row) => el(beyond(row) ? "b.bad.toned" : "span", errorText(row.error))],
      ["Tolerance", "number", (row) => toleranceText(row.tolerance)],
      ["Step", "number", (row) => row.step],
      ["Quantity", "number", (row) => row.quantity],
    ], worst, { limit: 10 })],
  ];
}

/** Errors span many powers of ten and may be exactly 0, so the axis is logarithmic with 0 as its floor. */
function errorChart({ quantity, tolerance, errors }, steps, knownBadStep) {
  const powers = [...errors, tolerance || largest(errors) || 1].filter((error) => error > 0).map(Math.log10);
  const top = Math.floor(Math.max(...powers)) + 1, lowest = Math.floor(Math.min(...powers));
  const stride = Math.ceil((top - lowest) / 4), ticks = [];
  for (let power = top; power > lowest - stride; power -= stride) ticks.unshift(power);
  const hasZero = errors.includes(0) || !tolerance;
  if (hasZero) ticks.unshift(ticks[0] - stride);
  const place = (error) => (error == null ? null : error > 0 ? Math.log10(error) : ticks[0]);
  // An error that is not finite is stored as null.
  const bad = errors.findIndex((error, index) => error > tolerance || steps[index] === knownBadStep);
  return lineChart({
    title: quantity,
    note: `${errors.some(Boolean) ? `up to ${errorText(largest(errors))}, ` : ""}tolerance ${errorText(tolerance)}`,
    steps,
    height: 150,
    badStep: steps[bad],
    lines: [
      { label: "error", values: steps.map((_, index) => place(errors[index])), color: bad < 0 ? "good" : "bad", text: (index) => (errors[index] == null ? "–" : errorText(errors[index])) },
      { label: "tolerance", values: steps.map(() => place(tolerance)), color: "muted", dash: [3, 4], text: () => "" },
    ],
    y: {
      scale: { range: () => [ticks[0] - stride / 8, top] },
      axis: { size: 46, splits: () => ticks, values: () => ticks.map((power, index) => (hasZero && !index ? "0" : power ? `1e${power}` : "1")) },
    },
  });
}
