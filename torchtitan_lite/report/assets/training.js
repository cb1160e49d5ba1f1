// A test's training curves, and its errors against each reference by step and by layer.

const MAX_METRIC_CHARTS = 6, EXPERT_LOAD = /^expert_(\d+)_load$/;

const metricNames = (steps) => [...new Set(steps.flatMap((step) => Object.keys(step.metrics)))];
const isOver = (row) => row.error == null || row.error > row.tolerance;
const toleranceAt = (series, index) => series.tolerances[index] ?? series.tolerance;
const measuredSeries = (comparison) => comparison?.series.filter((series) => series.errors.some((error) => error != null)) ?? [];
const comparisonName = ({ check, reference }) => (check === "replay" ? `${reference} (replay)` : reference);

function failedFirst(test) {
  const failed = (comparison) => test.checks.some((check) => check.name === comparison.check && check.passed === false);
  const explains = (comparison) => test.findings[0]?.check === comparison.check || test.checks.some((check) => check.name === comparison.check && check.detail && test.reason?.includes(check.detail));
  const isOldSide = (comparison) => comparison.check === "unchanged";
  return test.comparisons.toSorted((a, b) => failed(b) - failed(a) || explains(b) - explains(a) || isOldSide(b) - isOldSide(a));
}

function trainingPanel(test, stepCount) {
  if (!test.steps.length) return null;
  const comparisons = failedFirst(test), content = el("div");
  function draw(index, byUser) {
    if (byUser) address.update({ check: comparisons[index].check });
    const badStep = index === 0 ? test.divergence?.step : null;
    const own = comparisons[index]?.own_steps, shown = own?.length ? { ...test, steps: own } : test;
    fill(content, guarded(() => [
      shown !== test && el("p.muted", "Both sides are jobs of their own, with dropout off and the same samples."),
      comparisonView(shown, comparisons[index], badStep),
      stepTable(shown, comparisons[index], badStep),
    ]));
  }
  const chosen = Math.max(0, comparisons.findIndex((comparison) => comparison.check === address.read().check));
  const picker = choices("Reference", comparisons.map((comparison) => `against ${comparisonName(comparison)}`), chosen, draw);
  // Results of the first release do not say which job took a step.
  const jobsAreJoined = test.jobs.length > 1 && !firstStepsOfLaterJobs(test.steps).length;
  return [
    comparisons.length > 1 && el("div.picker", picker),
    content,
    jobsAreJoined && el("p.muted", `The steps of this test's ${test.jobs.length} jobs are numbered end to end.`),
    stepCount > test.steps.length && el("p.muted", `${test.steps.length} of ${plural(stepCount, "step")} are shown; results.json has them all.`),
  ];
}

function comparisonView(test, comparison, badStep) {
  const both = [["this test", test.steps], [comparison?.reference, comparison?.steps ?? []]];
  const curves = [
    el("div.charts",
      overlayChart("Loss", (step) => step.loss, ...both, badStep),
      overlayChart("Gradient norm", (step) => step.grad_norm, ...both, badStep)),
    metricCharts(test.steps, both, badStep),
    expertLoads(test.steps),
  ];
  if (!comparison) return curves;
  const measured = measuredSeries(comparison), knownBadStep = (series) => (test.divergence?.quantity === series.quantity ? badStep : null);
  // A null error was either not measured or not finite. After a divergence it may be the second.
  const isExact = (series) => series.errors.every((error) => error === 0 || (error == null && badStep == null));
  const exact = measured.filter(isExact), worst = comparison.worst_parameters.filter((row) => row.error !== 0);
  const sources = [...groupBy(measured.filter((series) => series.tolerance_source), (series) => series.tolerance_source)];
  const quantities = (some) => some.map((series) => series.quantity).join(", ");
  return [
    curves,
    measured.length > 0 && el("h3", `Relative error against ${comparisonName(comparison)}`),
    el("div.charts.small", measured.filter((series) => !isExact(series)).map((series) => stepErrorChart(series, test.steps, knownBadStep(series)))),
    exact.length > 0 && el("p.muted", `No difference at any compared step: ${quantities(exact)}.`),
    sources.map(([source, some]) => el("p.muted", `Tolerance of ${quantities(some)}: ${source}`)),
    measured.some((series) => run.estimated.includes(series.quantity) && !isExact(series)) && el("p.muted", "≈ marks a rough estimate: tensors are compared by their fingerprints."),
    worst.length > 0 && [el("h3", "Worst parameters"), labelledTable([
      ["Parameter", "mono.whole", (row) => breakable(row.parameter)],
      ["Error", "number", (row) => el(isOver(row) ? "b.bad.toned" : "span", errorOf(row.quantity, row.error))],
      ["Tolerance", "number", (row) => toleranceText(row.tolerance)],
      ["Step", "number", (row) => row.step],
      ["Quantity", "number", (row) => row.quantity],
    ], worst, { limit: 10 })],
  ];
}

/** What the trainer logged, such as the validation loss. It need not log a metric at every step. */
function metricCharts(steps, both, badStep) {
  const hasCurve = (name) => name === "validation_loss" || steps.filter((step) => step.metrics[name] != null).length > 1;
  const names = metricNames(steps).filter((name) => !EXPERT_LOAD.test(name) && hasCurve(name)).sort((a, b) => b.includes("loss") - a.includes("loss"));
  const chart = (name) => overlayChart(name, (step) => step.metrics[name], ...both, badStep, { sparse: true, height: 150 });
  return names.length > 0 && [
    el("h3", "Logged metrics ", names.length > MAX_METRIC_CHARTS && el("span.muted", `(${MAX_METRIC_CHARTS} of ${names.length}; the table below has them all)`)),
    el("div.charts.small", names.slice(0, MAX_METRIC_CHARTS).map(chart)),
  ];
}

function expertLoads(steps) {
  const names = metricNames(steps).filter((name) => EXPERT_LOAD.test(name));
  const last = steps.findLast((step) => step.metrics[names[0]] != null);
  if (!last) return null;
  const rows = names.map((name) => ({ expert: Number(name.match(EXPERT_LOAD)[1]), load: last.metrics[name] ?? 0 })).sort((a, b) => a.expert - b.expert);
  const full = largest(rows.map((row) => row.load));
  return [
    el("h3", `Load on each expert at step ${last.step} `, el("span.muted", `(an even load is ${percent(1 / rows.length)})`)),
    el("div.experts", table([
      ["Expert", "number.tight", (row) => row.expert, (row) => row.expert],
      ["Share of tokens", "number.tight", (row) => percent(row.load), (row) => row.load],
      ["", "", (row) => stackedBar([[`expert ${row.expert}`, row.load, color(0)]], full, percent)],
    ], rows, { limit: 16 })),
  ];
}

/** Every value that the charts draw. */
function stepTable(test, comparison, badStep) {
  const theirs = new Map(comparison?.steps.map((step) => [step.step, step]));
  const value = (title, valueOf) => [
    [title, "number", ({ step }) => number(valueOf(step))],
    [...theirs.values()].some((step) => valueOf(step) != null) &&
      [`${title} of reference`, "number.reference-value", ({ step }) => number(theirs.has(step.step) ? valueOf(theirs.get(step.step)) : null)],
  ];
  const error = (series) => [`${series.quantity} error`, "number", ({ index }) => {
    const error = series.errors[index], tolerance = toleranceAt(series, index);
    if (error == null) return "–";
    return [el(error > tolerance ? "b.bad.toned" : "span", errorOf(series.quantity, error)), series.tolerances.length > 0 && el("span.muted", ` / ${errorText(tolerance)}`)];
  }];
  return details("Values and errors by step", el("div.steps", table([
    ["Step", "number.tight", ({ step }) => step.step],
    firstStepsOfLaterJobs(test.steps).length > 0 && ["Job", "number.tight", ({ step }) => step.job],
    ...value("Loss", (step) => step.loss),
    ...value("Gradient norm", (step) => step.grad_norm),
    ...value("Learning rate", (step) => step.lr),
    ...measuredSeries(comparison).map(error),
    ...metricNames(test.steps).flatMap((name) => value(name, (step) => step.metrics[name])),
  ], test.steps.map((step, index) => ({ step, index })), { limit: 50, tone: ({ step }) => (step.step === badStep ? "bad" : "") })));
}

function stepErrorChart(series, steps, knownBadStep) {
  const { quantity, errors } = series, tolerances = steps.map((_, index) => toleranceAt(series, index));
  // An error that is not finite is stored as null.
  const bad = errors.findIndex((error, index) => error > tolerances[index] || steps[index]?.step === knownBadStep);
  const used = tolerances.filter((_, index) => errors[index] != null);
  const range = [...new Set([Math.min(...used), Math.max(...used)].map(errorText))].join(" to ");
  return errorChart(errors, tolerances, {
    title: quantity,
    note: `${errors.some(Boolean) ? `up to ${errorOf(quantity, largest(errors))}, ` : ""}tolerance ${range}`,
    xs: steps.map((step) => step.step),
    height: 150,
    mark: badStepMark(steps[bad]?.step, "over tolerance at step"),
  });
}

/** Errors span many powers of ten and may be exactly 0, so the axis is logarithmic with 0 as its floor. */
function errorChart(errors, tolerances, options) {
  const positive = [...errors, ...tolerances].filter((value) => value > 0), powers = positive.length ? positive.map(Math.log10) : [0];
  const top = Math.floor(Math.max(...powers)) + 1, lowest = Math.floor(Math.min(...powers));
  const stride = Math.ceil((top - lowest) / 4), ticks = [];
  for (let power = top; power > lowest - stride; power -= stride) ticks.unshift(power);
  const hasZero = errors.includes(0) || tolerances.includes(0);
  if (hasZero) ticks.unshift(ticks[0] - stride);
  const line = (values) => ({
    values: options.xs.map((_, index) => (values[index] == null ? null : values[index] > 0 ? Math.log10(values[index]) : ticks[0])),
    text: (index) => (values[index] == null ? "–" : errorText(values[index])),
  });
  return lineChart({
    ...options,
    lines: [
      { label: "error", ...line(errors), color: options.mark ? "bad" : "good" },
      { label: "tolerance", ...line(tolerances), color: "muted", dash: [3, 4] },
    ],
    y: {
      scale: { range: () => [ticks[0] - stride / 8, top] },
      axis: { size: 66, splits: () => ticks, values: () => ticks.map((power, index) => (hasZero && !index ? "0" : errorText(Number(`1e${power}`)))) },
    },
  });
}

const LAYERS_AROUND = 3;

function layersPanel(test) {
  // With no module to blame, as when every gradient has the same factor, the chart would point at an innocent one.
  if (test.divergence?.module == null) return null;
  const comparisons = failedFirst(test).filter((comparison) => comparison.layers.length);
  return comparisons.length > 0 && comparisons.map((comparison) => layersView(comparison, test.divergence?.module));
}

/** The error of each module in order of execution: a chart of all, and a table of those around the jump. */
function layersView(comparison, namedModule) {
  const rows = comparison.layers.map((layer, index) => ({ ...layer, position: index + 1 }));
  const first = rows.find((row) => row.module === namedModule && isOver(row)) ?? rows.find(isOver);
  const name = (row) => row.module || "(the whole model)";
  const layerTable = (some) => labelledTable([
    ["Order", "number.tight", (row) => row.position],
    ["Module", "mono.main.named", (row) => el(row === first ? "b" : "span", breakable(name(row)))],
    ["Estimated error", "number", (row) => el(isOver(row) ? "b.bad.toned" : "span", errorText(row.error))],
    ["Tolerance", "number", (row) => toleranceText(row.tolerance)],
    ["Pass", "number", (row) => row.direction],
  ], some, { tone: (row) => (row === first ? "bad" : "") });
  const turns = rows.filter((row, index) => index > 0 && row.direction !== rows[index - 1].direction);
  return [
    el("div.charts", errorChart(rows.map((row) => row.error), rows.map((row) => row.tolerance), {
      title: `Relative error against ${comparisonName(comparison)}`,
      note: "by module, in order of execution",
      xs: rows.map((row) => row.position),
      x: { name: "module", text: (index) => `${name(rows[index])}, ${rows[index].direction}` },
      mark: first && { x: first.position, text: `${first.module && "module "}${name(first)}, ${first.direction}` },
      dividers: turns.map((row) => ({ x: row.position, text: row.direction })),
    })),
    first ? layerTable(rows.filter((row) => Math.abs(row.position - first.position) <= LAYERS_AROUND)) : el("p.muted", "Every module is within its tolerance."),
    details(`All ${plural(rows.length, "error")} against ${comparisonName(comparison)}`, layerTable(rows)),
  ];
}
