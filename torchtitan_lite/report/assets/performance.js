// Where the time went: compiling, caches and operators.

function compilePanel({ compile }) {
  if (!compile) return null;
  const { ranks } = compile, severalJobs = ranks.some((rank) => rank.run > 1);
  const label = (rank) => `${severalJobs ? `job ${rank.run}, ` : ""}rank ${rank.rank ?? "?"}`;
  const slowest = ranks.toSorted((a, b) => b.seconds - a.seconds)[0];

  // Ranks mostly do the same, so list each entry once, with the ranks that have it.
  function across(key) {
    const found = ranks.flatMap((rank) => rank[key].map((item) => ({ item, rank: rank.rank ?? 0 })));
    return [...groupBy(found, ({ item }) => JSON.stringify(item)).values()].map((group) => ({ ...group[0].item, ranks: rankList(group.map(({ rank }) => rank)) }));
  }
  const recompiles = across("recompiles"), breaks = across("graph_breaks");
  const listing = (title, columns, rows) => rows.length > 0 && [el("h3", title), el("div.stacked", table(columns, rows, { limit: 10 }))];
  return [
    facts({ "Compile time": duration(compile.seconds), Unattributed: duration(compile.unattributed_seconds), Recompiles: compile.recompiles, "Graph breaks": compile.graph_breaks }),
    notices(compile.warnings),
    listing("Recompiles", [
      ["Frame", "wide", (row) => row.frame],
      ["When", "tight", (row) => row.step != null && `step ${row.step}`],
      ["Guard that failed", "mono.prose", (row) => row.guard],
      ["Where", "tight", (row) => row.ranks],
    ], recompiles),
    listing("Graph breaks", [
      ["Source", "mono.wide", (row) => row.source],
      ["Reason", "prose", (row) => row.reason],
      ["Where", "tight", (row) => row.ranks],
    ], breaks),
    slowest && [phaseBars(ranks, label), details(`Frames of ${label(slowest)}, the slowest`, table([
      ["Id", "tight", (frame) => frame.compile_id],
      ["Function", "mono", (frame) => [frame.name, el("div.muted", frame.source)]],
      ["Cache hits", "number", (frame) => frame.cache_hits],
      ["Misses", "number", (frame) => frame.cache_misses],
      ["Time", "number", (frame) => duration(frame.seconds), (frame) => frame.seconds],
    ], slowest.frames, { limit: 20 }))],
  ];
}

function phaseBars(ranks, label) {
  const phasesOf = (rank) => [
    ...rank.frames.flatMap((frame) => Object.entries(frame.phases)),
    ...Object.entries(rank.runtime),
    ...Object.values(rank.unattributed).map((seconds) => ["unattributed", seconds]),
  ];
  const rows = ranks.map((rank) => ({ rank, phases: new Map(totals(phasesOf(rank))) }));
  const names = totals(rows.flatMap((row) => [...row.phases])).map(([name]) => name);
  const total = (row) => sum([...row.phases.values()]), full = largest(rows.map(total));
  const most = (name) => duration(largest(rows.map((row) => row.phases.get(name) ?? 0)));
  return names.length > 0 && [
    el("h3", "Time by phase ", el("span.muted", "(the legend gives the largest over the ranks)")),
    legend(names.map((name, index) => [`${name} ${most(name)}`, color(index)])),
    table([
      ["Rank", "tight", (row) => label(row.rank)],
      ["Time", "number.tight", (row) => duration(total(row))],
      ["Phases", "", (row) => stackedBar(names.map((name, index) => [name, row.phases.get(name), color(index)]), full, duration)],
    ], rows, { limit: 16 }),
  ];
}

function cacheWaitsPanel({ cache_waits: waits }) {
  const count = (title, key, format = String) => [title, "number", (wait) => format(wait[key]), (wait) => wait[key]];
  return waits.length > 0 && table([
    ["Rank", "tight", (wait) => wait.rank],
    ["Cache", "tight", (wait) => `${wait.cache} ${wait.operation}`],
    count("Waited", "seconds", duration), count("Longest", "longest_seconds", duration),
    count("Calls", "count"), count("Hits", "hits"), count("Misses", "misses"), count("Errors", "errors"),
  ], waits, { limit: 16, tone: (wait) => (wait.errors ? "bad" : "") });
}

const SPAN_COLORS = { compute: color(0), communication: color(1), waiting: "var(--rest)", probe: color(4), forward: color(2), backward: color(3) };
const RANK_TIME = ["compute", "communication", "waiting", "probe"];

function profilePanel({ profile }) {
  if (!profile) return null;
  const onDevice = profile.self_device_us > 0, selfTime = (op) => (onDevice ? op.self_device_us : op.self_cpu_us);
  const ops = profile.ops.toSorted((a, b) => selfTime(b) - selfTime(a)), whole = onDevice ? profile.self_device_us : profile.self_cpu_us;
  const time = (title, key, classes = "") => [title, `number.${classes}`, (op) => micros(op[key]), (op) => op[key]];
  const busiest = largest(profile.ranks.map((rank) => sum(RANK_TIME.map((kind) => rank[`${kind}_us`]))));
  return [
    facts({
      "Self CPU time": micros(profile.self_cpu_us),
      "Self device time": onDevice && micros(profile.self_device_us),
      "Probe time": profile.probe_us > 0 && micros(profile.probe_us),
      Straggler: profile.straggler != null && `rank ${profile.straggler}, by ${micros(profile.straggler_delay_us)}`,
      "Pipeline idle": profile.pipeline_idle_share != null && percent(profile.pipeline_idle_share),
    }),
    notices(profile.warnings),
    profile.ranks.length > 0 && [el("h3", "Time by rank"), rankTimeline(profile.ranks), labelledTable([
      ["Rank", "tight.named.whole", (rank) => rank.rank],
      ...RANK_TIME.map((kind) => time(kind[0].toUpperCase() + kind.slice(1), `${kind}_us`, "tight")),
      ["", "whole", (rank) => stackedBar(RANK_TIME.map((kind) => [kind, rank[`${kind}_us`], SPAN_COLORS[kind]]), busiest, micros)],
    ], profile.ranks, { limit: 16 })],
    ops.length > 0 && [el("h3", "Operators by self time"), labelledTable([
      ["Operator", "mono.whole", (op) => op.name, (op) => op.name],
      ["", "wide.whole", (op) => stackedBar([[op.name, selfTime(op), color(0)]], selfTime(ops[0]), micros)],
      ["Share", "number", (op) => whole > 0 && percent(selfTime(op) / whole)],
      onDevice && time("Self device", "self_device_us"),
      onDevice && time("Total device", "device_us"),
      time("Self CPU", "self_cpu_us"),
      time("Total CPU", "cpu_us"),
      ["Calls", "number", (op) => op.calls.toLocaleString("en"), (op) => op.calls],
    ], ops, { limit: 12 })],
  ];
}

function rankTimeline(ranks) {
  const bar = (span) => ({
    start: span.start_us / 1e6,
    length: span.duration_us / 1e6,
    background: SPAN_COLORS[span.kind],
    title: `${[...new Set([span.kind, span.label])].join(" ")}: ${micros(span.duration_us)}`,
    text: !RANK_TIME.includes(span.kind) && span.label,
  });
  const lanes = ranks.flatMap((rank) => {
    const staged = rank.timeline.filter((span) => !RANK_TIME.includes(span.kind));
    const stages = [...groupBy(staged, (span) => span.stage)].sort((a, b) => a[0] - b[0]);
    return [
      { label: el("b", `rank ${rank.rank}`), first: true, spans: rank.timeline.filter((span) => RANK_TIME.includes(span.kind)).map(bar) },
      ...stages.map(([stage, spans]) => ({ label: el("span.muted", stage == null ? "passes" : `stage ${stage}`), spans: spans.map(bar) })),
    ];
  });
  const kinds = new Set(ranks.flatMap((rank) => rank.timeline.map((span) => span.kind)));
  const holder = el("div.ranks"), zooms = [1, 4, 16];
  /** The time in the middle of the view stays there. */
  function zoomTo(index) {
    const old = holder.firstElementChild, label = old?.querySelector(".lane > :first-child").offsetWidth;
    const middle = old && (old.scrollLeft + (old.clientWidth - label) / 2) / (old.scrollWidth - label);
    const pane = fill(holder, timeline(lanes, zooms[index])).firstElementChild;
    if (old) pane.scrollLeft = middle * (pane.scrollWidth - label) - (pane.clientWidth - label) / 2;
  }
  return kinds.size > 0 && [
    el("div.row.spread",
      legend(Object.entries(SPAN_COLORS).filter(([kind]) => kinds.has(kind))),
      choices("Zoom", zooms.map((zoom) => `${zoom}×`), 0, zoomTo)),
    holder,
    el("p"),
  ];
}
