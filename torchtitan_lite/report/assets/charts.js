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

/** Lines are {label, values, color, width?, dash?, text?}. `badStep` is marked; `y` adds to the value axis and its scale. */
function lineChart({ title, note, steps, lines, badStep, height = 210, y = {} }) {
  const holder = el("div", { role: "img", "aria-label": `${title} by step`, style: { "min-height": `${height + 26}px` } });
  const axis = { stroke: () => cssColor("muted"), grid: { stroke: () => cssColor("line"), width: 1 }, ticks: { show: false }, font: AXIS_FONT, gap: 6 };
  const options = {
    height,
    padding: [18, 12, 0, 0],
    scales: { x: { time: false, range: (_, low, high) => (low < high ? [low, high] : [steps[0] - 1, steps.at(-1) + 1]) }, y: y.scale ?? {} },
    axes: [
      { ...axis, size: 26, incrs: STEP_TICKS, space: 36 },
      { ...axis, size: 58, values: (_, ticks) => ticks.map((tick) => (Math.abs(tick) >= 1e5 ? errorText(tick) : number(tick))), ...y.axis },
    ],
    cursor: { y: false, sync: { key: "step" } },
    series: [
      { label: "step" },
      ...lines.map((line) => ({
        label: line.label,
        stroke: () => cssColor(line.color),
        width: line.width ?? 2,
        dash: line.dash?.map((length) => length * devicePixelRatio),
        points: { show: steps.length === 1 || (!line.dash && !line.width && steps.length <= 60), size: 5, fill: () => cssColor(line.color) },
        value: (_, value, __, index) => line.text?.(index) ?? number(value),
      })),
    ],
    hooks: { draw: [(chart) => badStep != null && markStep(chart, badStep)] },
  };
  let chart;
  new ResizeObserver(([{ contentRect: { width } }]) => requestAnimationFrame(() => {
    if (!width || !holder.isConnected) return;
    if (!chart) openCharts.add((chart = new uPlot({ ...options, width }, [steps, ...lines.map((line) => line.values)], holder)));
    else if (chart.width !== width) chart.setSize({ width, height });
  })).observe(holder);
  return el("figure", el("figcaption", title, note && el("span.muted", ` ${note}`)), holder);
}

function markStep(chart, step) {
  const { ctx, bbox } = chart, x = chart.valToPos(step, "x", true), scale = devicePixelRatio;
  if (x < bbox.left - 1 || x > bbox.left + bbox.width + 1) return;
  ctx.save();
  ctx.fillStyle = cssColor("bad");
  ctx.fillRect(x - 0.75 * scale, bbox.top - 2 * scale, 1.5 * scale, bbox.height + 2 * scale);
  ctx.font = `600 ${11 * scale}px system-ui, sans-serif`;
  ctx.textAlign = x > bbox.left + bbox.width / 2 ? "right" : "left";
  ctx.textBaseline = "bottom";
  ctx.fillText(`first bad step: ${step}`, x, bbox.top - 3 * scale);
  ctx.restore();
}

/** One quantity of two runs, whose steps need not be the same. Runs are [label, steps]. */
function overlayChart(title, valueOf, [label, steps], [otherLabel, otherSteps], badStep) {
  const numbers = [...new Set([...steps, ...otherSteps].map((step) => step.step))].sort((a, b) => a - b);
  function values(source) {
    const byNumber = new Map(source.map((step) => [step.step, valueOf(step)]));
    return numbers.map((number) => byNumber.get(number) ?? null);
  }
  const lines = [
    // Wide and underneath, so that both lines show where they agree.
    { label: otherLabel, values: values(otherSteps), color: "underlay", width: 7 },
    { label, values: values(steps), color: "c0" },
  ].filter((line) => line.values.some((value) => value != null));
  return lines.length > 0 && lineChart({ title, steps: numbers, lines, badStep });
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
  return el("div.scroll", el("div.lanes", { style: { width: `${100 * zoom}%`, "--tick": at(tick) } },
    el("div.lane.axis", el("div"), el("div.track", ticks.map((seconds) => el("span", { style: { left: at(seconds) } }, tickText(seconds))))),
    lanes.map((lane) => el(`div.lane.${lane.first ? "first" : ""}`, el("div", lane.label), el("div.track", lane.spans.map(bar))))));
}
