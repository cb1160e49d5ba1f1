// Line charts on uPlot, and lanes of spans over time.

const openCharts = new Set();
const AXIS_FONT = "11px system-ui, sans-serif";
const STEP_TICKS = [1, 2, 5, 10, 20, 50, 100, 200, 500, 1e3, 2e3, 5e3, 1e4, 2e4, 5e4, 1e5, 1e6, 1e7];

/** A canvas cannot use a CSS variable, so resolve it in the current theme. */
function cssColor(name) {
  const sample = document.body.appendChild(el("i", { style: { color: `var(--${name})` } }));
  const value = getComputedStyle(sample).color;
  sample.remove();
  return value;
}

const repaintCharts = () => openCharts.forEach((chart) => chart.redraw());

function closeCharts() {
  openCharts.forEach((chart) => chart.destroy());
  openCharts.clear();
}

/**
 * Lines are {label, values, color, width?, dash?, text?(index), breaks?, sparse?}.
 * A line is cut before each x in `breaks`, and at each missing value unless it is `sparse`.
 * `mark` is {x, text}. `dividers` are {x, text} too, drawn before their x. `x` and `y` adjust the axes.
 */
function lineChart({ title, note, xs, lines, mark, dividers = [], height = 210, x = { name: "step" }, y = {} }) {
  const holder = el("div", { role: "img", "aria-label": `${title} by ${x.name}`, style: { "min-height": `${height + 26}px` } });
  const axis = { stroke: () => cssColor("muted"), grid: { stroke: () => cssColor("line"), width: 1 }, ticks: { show: false }, font: AXIS_FONT, gap: 6 };
  const reset = el("button.reset", { type: "button", hidden: "", click: resetZoom }, "Reset zoom");
  const pixel = (chart, value) => Math.round(chart.valToPos(value, "x", true));
  const before = (value) => xs[xs.indexOf(value) - 1];
  // A variable, unlike a resolved colour, follows the theme.
  const themed = (_, index) => `var(--${lines[index - 1].color})`;
  const hasFewPoints = (line) => line.values.filter((value) => value != null).length <= (line.dash || line.width ? 1 : 60);
  const options = {
    height,
    padding: [18, 20, 0, 0],
    scales: { x: { time: false, range: (_, low, high) => (low < high ? [low, high] : [xs[0] - 1, xs.at(-1) + 1]) }, y: y.scale ?? {} },
    axes: [
      { ...axis, size: 26, incrs: STEP_TICKS, space: 44 },
      { ...axis, size: 58, values: (_, ticks) => ticks.map((tick) => (Math.abs(tick) >= 1e5 ? twoDigits(tick) : number(tick))), ...y.axis },
    ],
    cursor: { y: false, sync: { key: x.name === "step" ? "step" : null }, points: { fill: themed, stroke: themed } },
    legend: { markers: { stroke: themed, dash: (_, index) => (lines[index - 1].dash ? "dotted" : "solid") } },
    series: [
      { label: x.name, value: (_, value, __, index) => (index == null ? "–" : x.text?.(index) ?? value) },
      ...lines.map((line) => ({
        label: line.label,
        stroke: () => cssColor(line.color),
        width: line.width ?? 2,
        dash: line.dash?.map((length) => length * devicePixelRatio),
        gaps: (chart, _, __, ___, gaps) => [...(line.sparse ? [] : gaps), ...(line.breaks ?? []).map((value) => [pixel(chart, before(value)), pixel(chart, value)])].sort((a, b) => a[0] - b[0]),
        points: { show: hasFewPoints(line), size: 5, fill: () => cssColor(line.color) },
        value: (_, value, __, index) => line.text?.(index) ?? number(value),
      })),
    ],
    hooks: {
      draw: [(chart) => {
        dividers.forEach((one) => drawRule(chart, (before(one.x) + one.x) / 2, one.text, "muted", chart.bbox.height / devicePixelRatio - 8));
        if (mark) drawRule(chart, mark.x, mark.text, "bad", -3);
      }],
      setScale: [({ scales }) => (reset.hidden = scales.x.min <= xs[0] && scales.x.max >= xs.at(-1))],
    },
  };
  let chart;
  new ResizeObserver(([{ contentRect: { width } }]) => requestAnimationFrame(() => {
    if (!width || !holder.isConnected) return;
    if (!chart) openCharts.add((chart = new uPlot({ ...options, width }, [xs, ...lines.map((line) => line.values)], holder)));
    else if (chart.width !== width) chart.setSize({ width, height });
  })).observe(holder);
  return el("figure", el("figcaption", title, note && el("span.muted", ` ${note}`)), reset, holder);
}

// Dragging zooms every chart by step at once, so the reset applies to all too.
function resetZoom() {
  openCharts.forEach((chart) => chart.setScale("x", { min: chart.data[0][0], max: chart.data[0].at(-1) }));
}

/** A vertical line, whose text is `offset` pixels below the top of the plot. */
function drawRule(chart, value, text, color, offset) {
  const { ctx, bbox } = chart, x = chart.valToPos(value, "x", true), scale = devicePixelRatio;
  if (x < bbox.left - 1 || x > bbox.left + bbox.width + 1) return;
  ctx.save();
  ctx.fillStyle = cssColor(color);
  ctx.fillRect(x - 0.75 * scale, bbox.top - 2 * scale, 1.5 * scale, bbox.height + 2 * scale);
  ctx.font = `600 ${11 * scale}px system-ui, sans-serif`;
  ctx.textAlign = "left";
  ctx.textBaseline = "bottom";
  const width = ctx.measureText(text).width, gap = 4 * scale;
  const left = x + gap + width < bbox.left + bbox.width ? x + gap : Math.max(x - gap - width, Math.min(bbox.left, ctx.canvas.width - width), 0);
  ctx.fillText(text, left, bbox.top + offset * scale);
  ctx.restore();
}

const firstStepsOfLaterJobs = (steps) => steps.filter((step, index) => index > 0 && step.job !== steps[index - 1].job);
const badStepMark = (step, label = "first bad step:") => (step == null ? null : { x: step, text: `${label} ${step}` });

/** One quantity of two tests, whose steps need not be the same. Each is [label, steps]. Every job has its own curve. */
function overlayChart(title, valueOf, [label, steps], [otherLabel, otherSteps], badStep, { sparse, height, markLabel } = {}) {
  const xs = [...new Set([...steps, ...otherSteps].map((step) => step.step))].sort((a, b) => a - b);
  function line(source) {
    const byNumber = new Map(source.map((step) => [step.step, valueOf(step)]));
    return { sparse, values: xs.map((step) => byNumber.get(step) ?? null), breaks: firstStepsOfLaterJobs(source).map((step) => step.step) };
  }
  const lines = [
    // Wide and underneath, so that both lines show where they agree.
    { label: otherLabel, ...line(otherSteps), color: "underlay", width: 7 },
    { label, ...line(steps), color: "c0" },
  ].filter((one) => one.values.some((value) => value != null));
  const dividers = firstStepsOfLaterJobs(steps).map((step) => ({ x: step.step, text: `job ${step.job}` }));
  return lines.length > 0 && lineChart({ title, xs, lines, height, dividers, mark: badStepMark(badStep, markLabel) });
}

/** Lanes are {label, first?, spans: [{start, length, background, title, text?}]}, in seconds. */
function timeline(lanes, zoom = 1) {
  const end = largest(lanes.flatMap((lane) => lane.spans.map((span) => span.start + span.length))) || 1;
  const rough = end / ((innerWidth < 700 ? 3 : 8) * zoom), power = 10 ** Math.floor(Math.log10(rough));
  const tick = rough > 30 ? 60 * Math.ceil(rough / 60) : [1, 2, 5, 10].map((n) => n * power).find((n) => n >= rough);
  const at = (seconds) => `${(100 * seconds) / end}%`;
  const ticks = Array.from({ length: Math.ceil(end / tick - 0.4) }, (_, index) => index * tick);
  const tickText = (seconds) => (tick >= 60 ? `${seconds / 60} min` : end < 2 ? `${number(seconds * 1e3)} ms` : `${number(seconds)} s`);
  const bar = ({ start, length, background, title, text }) =>
    el("span", { title, style: { left: at(start), width: at(length), background } }, (length / end) * zoom > 0.025 && text);
  return scrollPane(el("div.lanes", { style: { width: `${100 * zoom}%`, "--tick": at(tick) } },
    el("div.lane.axis", el("div"), el("div.track", ticks.map((seconds) => el("span", { style: { left: at(seconds) } }, tickText(seconds))))),
    lanes.map((lane) => el(`div.lane.${lane.first ? "first" : ""}`, el("div", lane.label), el("div.track", lane.spans.map(bar))))));
}
