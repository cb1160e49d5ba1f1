// The first screen: what broke, then every test.

const FIRST_FAILURES = 8;
const TONES = { failed: "bad", timeout: "bad", interrupted: "warn", flaky: "warn", passed: "good", xfailed: "rest", skipped: "rest" };
const MARKS = { failed: "✕", timeout: "✕", interrupted: "?", flaky: "◐", passed: "●", xfailed: "○", skipped: "○" };
const TABS = { tests: ["Tests", testTable], coverage: ["Coverage", coverageGrid], timeline: ["Timeline", runTimeline], artifacts: ["Artifacts", artifactSizes] };

const isFailure = (test) => TONES[test.status] === "bad";
const testAddress = (test) => `#${new URLSearchParams({ test: test.name })}`;
const testLink = (test) => el("a", { href: testAddress(test) }, test.name);
const bytesOf = (owner) => sum(Object.values(owner.bytes));

/** Built once, so that the search and the filter are still there on the way back from a test. */
function createOverview(run) {
  const byStatus = groupBy(run.tests, (test) => test.status), statuses = [...byStatus.keys()];
  const content = el("section.card"), count = el("span.muted", { role: "status" });
  const tabs = Object.entries(TABS).map(([key, [title]]) => el("a", { href: `#view=${key}` }, title));
  const search = el("input", { type: "search", placeholder: "Search names, causes, tags and features", "aria-label": "Search tests", input: draw });
  let tab, status;

  function draw() {
    if (!tab) return;
    const terms = search.value.toLowerCase().split(/\s+/);
    const shown = run.tests.filter((test) => {
      const text = [test.name, test.status, test.description, test.cause, ...test.tags, ...test.features].join(" ").toLowerCase();
      return (!status || test.status === status) && terms.every((term) => text.includes(term));
    });
    const whole = shown.length === run.tests.length;
    fill(count, !whole && `${shown.length} of ${run.tests.length}`);
    fill(content, shown.length ? guarded(() => TABS[tab][1](shown, whole ? run.references : [])) : el("p.muted", "No test matches."));
  }

  const filters = [`all ${run.tests.length}`, ...statuses.map((name) => `${name} ${byStatus.get(name).length}`)];
  const node = el("div",
    el("h1", { tabindex: -1 }, run.tally.map(([name, text], index) => [index > 0 && ", ", el(`span.${name}.${!index || TONES[name] === "bad" ? "toned" : ""}`, text)])),
    meta(...run.facts),
    el("div.tally", statuses.map((name) => el(`span.${name}`, { title: name, style: { flex: byStatus.get(name).length } }))),
    notices(run.warnings),
    failureCards(run.tests.filter(isFailure)),
    el("nav.tabs", { "aria-label": "Views of the run" }, tabs),
    el("div.row", search, count, choices("Status", filters, 0, (index) => draw((status = statuses[index - 1])))),
    content,
    el("p.keys", el("kbd", "/"), " searches. ", el("kbd", "j"), " and ", el("kbd", "k"), " step through the tests. ", el("kbd", "Esc"), " comes back here."));

  function open(wanted) {
    const key = Object.hasOwn(TABS, wanted) ? wanted : tab ?? "tests";
    if (key === tab) return;
    tab = key;
    tabs.forEach((link) => (link.ariaCurrent = link.hash === `#view=${key}` ? "page" : null));
    draw();
  }
  return { node, search, open };
}

function failureCards(failures) {
  const card = (test) => el("article.card.failure.brief",
    el("div.row.spread", el("h2", badge(test.status), " ", testLink(test)), meta(...test.where)),
    el("p.cause", test.cause),
    test.rerun && command(test.rerun));
  const rest = failures.slice(FIRST_FAILURES);
  const showRest = el("button", { type: "button", click: () => showRest.replaceWith(...rest.map(card)) }, `Show ${plural(rest.length, "more failure")}`);
  return el("section", { "aria-label": "Failures" }, failures.slice(0, FIRST_FAILURES).map(card), rest.length > 0 && showRest);
}

function testTable(tests) {
  const order = Object.keys(TONES), any = (key) => tests.some((test) => test[key]);
  return table([
    ["Status", "tight", (test) => badge(test.status), (test) => order.indexOf(test.status)],
    ["Test", "", (test) => [testLink(test), el("div.note", test.cause || test.warning || test.description)], (test) => test.name],
    ["Ranks", "number.optional", (test) => test.ngpu, (test) => test.ngpu],
    any("checks") && ["Checks", "number.optional", (test) => test.checks],
    any("error") && ["Max error", "number.optional", (test) => test.error && errorText(Number(test.error)), (test) => Number(test.error)],
    any("compile") && ["Compile", "number.optional", (test) => test.compile > 0 && duration(test.compile), (test) => test.compile],
    ["Time", "number", (test) => test.seconds > 0 && wallTime(test.seconds), (test) => test.seconds],
  ], tests);
}

function coverageGrid(tests) {
  const features = totals(tests.flatMap((test) => test.features.map((feature) => [feature, 1]))).map(([name]) => name);
  if (!features.length) return el("p.muted", "These tests name no features. The built-in trainer's tests take them from their overrides.");
  const passing = (feature) => tests.filter((test) => test.status === "passed" && test.features.includes(feature)).length;
  const uncovered = features.filter((feature) => !passing(feature));
  const column = (feature) => [
    [el("span", feature), el(`div.${passing(feature) ? "" : "bad.toned"}`, passing(feature))],
    "cell",
    (test) => test.features.includes(feature) && el(`span.toned.${test.status}`, { title: `${test.name}, ${feature}: ${test.status}` }, MARKS[test.status]),
  ];
  const marks = [...groupBy(new Set(tests.map((test) => test.status)), (status) => MARKS[status])];
  return el("div.coverage",
    uncovered.length > 0 && el("p.notice", `No passing test covers ${uncovered.join(", ")}.`),
    el("div.legend", marks.map(([mark, names]) => el("span", el(`span.toned.${names[0]}`, mark), ` ${names.join(" or ")}`))),
    table([["Passing tests", "", testLink], ...features.map(column)], tests.toSorted((a, b) => a.index - b.index)));
}

function runTimeline(tests, references) {
  const lane = (work, label, tone) => ({
    label,
    spans: [{ start: work.started, length: work.seconds, background: `var(--${tone})`, title: `${work.name}: ${work.status ?? "reference"}, ${duration(work.seconds)}` }],
  });
  const lanes = [
    ...tests.filter((test) => test.started != null).map((test) => lane(test, testLink(test), TONES[test.status])),
    ...references.map((reference) => lane(reference, el("span.muted", { title: reference.name }, reference.name), "c0")),
  ].sort((a, b) => a.spans[0].start - b.spans[0].start);
  if (!lanes.length) return el("p.muted", "None of these tests started.");
  const kinds = [["passed", "good"], ["failed or timed out", "bad"], ["flaky or interrupted", "warn"], ["failed as expected", "rest"], ["reference run", "c0"]];
  const used = new Set(lanes.map((one) => one.spans[0].background));
  return [legend(kinds.map(([text, tone]) => [text, `var(--${tone})`]).filter(([, background]) => used.has(background))), timeline(lanes)];
}

function artifactSizes(tests, references) {
  const owners = [...tests, ...references].filter(bytesOf).sort((a, b) => bytesOf(b) - bytesOf(a));
  if (!owners.length) return el("p.muted", "These tests left no files.");
  const kinds = totals(owners.flatMap((owner) => Object.entries(owner.bytes)));
  const bar = (owner) => stackedBar(kinds.map(([kind], index) => [kind, owner.bytes[kind], color(index)]), bytesOf(owners[0]), size);
  return [
    facts({ "All artifacts": size(sum(owners.map(bytesOf))) }),
    legend(kinds.map(([kind, bytes], index) => [`${kind} ${size(bytes)}`, color(index)])),
    table([
      ["Test", "wide", (owner) => (owner.status ? testLink(owner) : el("span.muted", `${owner.name} (reference)`))],
      ["Size", "number.tight", (owner) => size(bytesOf(owner))],
      ["By kind", "", bar],
    ], owners, { limit: 60 }),
  ];
}
