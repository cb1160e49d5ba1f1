// The first screen: what broke, then every test.

const FIRST_FAILURES = 8;
const TONES = { failed: "bad", timeout: "bad", inconclusive: "warn", interrupted: "warn", flaky: "warn", passed: "good", xfailed: "rest", skipped: "rest" };
const MARKS = { failed: "✕", timeout: "✕", inconclusive: "?", interrupted: "?", flaky: "◐", passed: "●", xfailed: "○", skipped: "○" };
const TABS = { tests: ["Tests", testTable], coverage: ["Coverage", coverageGrid], timeline: ["Timeline", runTimeline], artifacts: ["Artifacts", artifactSizes] };

const isFailure = (test) => TONES[test.status] === "bad";
const countOf = (tests, more = "") => plural(tests.length, more + (tests.every(isFailure) ? "failure" : tests.some(isFailure) ? "failed or inconclusive test" : "inconclusive test"));
const testAddress = (test) => address.format({ test: test.name });
const testLink = (test) => el("a", { href: testAddress(test) }, breakable(test.name));
const bytesOf = (owner) => sum(Object.values(owner.bytes));
const markBadges = (test) => Object.entries(test.marks).map(([label, meaning]) => [" ", el("span.status.neutral", { title: meaning }, label)]);
const lintBadges = (test) => test.lints.map((id) => [" ", el("span.status.warn", { title: "a lint" }, id)]);
// "≈" marks an error that was estimated from fingerprints.
const errorOf = (quantity, error) => `${error && run.estimated.includes(quantity) ? "≈" : ""}${errorText(error)}`;

// [name in the address, title, classes, cell, sort key]
const TEST_COLUMNS = [
  ["status", "Status", "tight", (test) => badge(test.status), (test) => Object.keys(TONES).indexOf(test.status)],
  ["name", "Test", "main", (test) => [testLink(test), markBadges(test), lintBadges(test), el("div.note", test.cause || test.warnings[0] || test.description)], (test) => test.name],
  ["ngpu", "Ranks", "number", (test) => test.ngpu, (test) => test.ngpu],
  ["checks", "Checks", "number", (test) => [test.checks, test.unchecked.length > 0 && el("span.muted.below", { title: test.unchecked.join(", ") }, ` ${test.unchecked.length} not checked`)]],
  ["error", "Worst difference from a reference", "number", ({ error }) => error && [errorOf(error.quantity, error.error), error.error > 0 && el("span.muted.below", ` ${error.quantity}, step ${error.step}${error.tolerance ? `, tolerance ${errorText(error.tolerance)}` : ""}`)], (test) => test.error?.error],
  ["compile", "Compile", "number", (test) => test.compile > 0 && duration(test.compile), (test) => test.compile],
  ["seconds", "Time", "number", (test) => test.seconds > 0 && wallTime(test.seconds), (test) => test.seconds],
];

/** In the address, `sort=seconds` ascends and `sort=-seconds` descends. */
function currentSort() {
  const { sort = "" } = address.read(), column = TEST_COLUMNS.findIndex(([name]) => name === sort.replace(/^-/, ""));
  return column < 0 ? null : { column, descending: sort.startsWith("-") };
}

/** A term matches at the start of a word: `pp` finds "fsdp+pp" and not "skipped", and `error` finds "ValueError". */
function hasTerm(text, term) {
  const lower = text.toLowerCase(), both = (kind, at) => kind.test(text[at - 1] ?? "") && kind.test(text[at]);
  for (let at = lower.indexOf(term); at >= 0; at = lower.indexOf(term, at + 1)) {
    const startsCamelCaseWord = /[a-z][A-Z]/.test(text.slice(at - 1, at + 1));
    if (startsCamelCaseWord || !(both(/[a-z]/i, at) || both(/\d/, at))) return true;
  }
  return false;
}

/** This run's tests under the address's search, status filter and sort. */
function listedTests() {
  const { q = "", status } = address.read(), terms = q.toLowerCase().split(/\s+/).filter(Boolean);
  const filters = run.tests.some((test) => test.status === status);
  const listed = run.tests.filter((test) => {
    const text = [test.name, test.status, run.status_text[test.status], test.description, test.cause, test.warnings, test.tags, test.features, test.lints.map((id) => `lints ${id}`), test.observed, Object.keys(test.marks)].flat().join(" ");
    return (!filters || test.status === status) && terms.every((term) => hasTerm(text, term));
  });
  return sortRows(listed, TEST_COLUMNS.map((column) => column.slice(1)), currentSort());
}

function overview() {
  const { view: wanted, q = "", status } = address.read(), tab = Object.hasOwn(TABS, wanted) ? wanted : "tests";
  const byStatus = groupBy(run.tests, (test) => test.status), statuses = [...byStatus.keys()];
  const content = el("section.card"), count = el("span.muted", { role: "status" });
  const tabs = Object.entries(TABS).map(([key, [title]]) => el("a", { href: `#view=${key}`, "aria-current": key === tab ? "page" : null }, title));
  const search = el("input", { type: "search", value: q, placeholder: "Search names, causes, tags and lints", "aria-label": "Search tests", input: () => draw({ q: search.value }) });

  function draw(changes) {
    if (changes) address.update(changes);
    const listed = listedTests(), isAll = listed.length === run.tests.length;
    fill(count, !isAll && `${listed.length} of ${run.tests.length}`);
    fill(content, listed.length ? guarded(() => TABS[tab][1](listed, isAll)) : el("p.muted", "No test matches."));
  }

  const filters = [`all ${run.tests.length}`, ...statuses.map((name) => `${name} ${byStatus.get(name).length}`)];
  return el("div",
    el("h1", { tabindex: -1 }, run.tally.map(([name, text], index) => [index > 0 && ", ", el(`span.${name}.${!index || TONES[name] === "bad" ? "toned" : ""}`, text)]),
      run.notes.filter(Boolean).map((text) => [" ", el("span.muted.aside", el("span.dot", "· "), text)])),
    meta(...run.facts),
    el("div.tally", statuses.map((name) => el(`span.${name}`, { title: name, style: { flex: byStatus.get(name).length } }))),
    notices(run.warnings),
    failureCards("Failures", run.tests.filter(isFailure)),
    failureCards("Inconclusive tests", run.tests.filter((test) => test.status === "inconclusive")),
    run.earlier.length > 0 && [
      el("h2.between", `${countOf(run.earlier)} from an earlier run `, el("span.muted", "(not run this time, and not counted above)")),
      failureCards("Earlier failures", run.earlier),
    ],
    el("nav.tabs", { "aria-label": "Views of the run" }, tabs),
    el("div.row", search, count, choices("Status", filters, statuses.indexOf(status) + 1, (index, byUser) => draw(byUser && { status: statuses[index - 1] }))),
    content,
    el("p.keys", el("kbd", "/"), " searches. ", el("kbd", "j"), " and ", el("kbd", "k"), " step through the listed tests. ", el("kbd", "Esc"), " comes back here."));
}

function failureCards(label, failures) {
  const card = (test) => el(`article.card.failure.brief.${test.status}.${test.earlier ? "earlier" : ""}`,
    el("div.row.spread", el("h2", badge(test.status), " ", testLink(test), markBadges(test)), meta(test.earlier, ...test.where)),
    el("p.cause", prose(test.cause)),
    test.fix && el("p.muted", "Fix: ", test.fix),
    test.rerun && command(test.rerun));
  const count = place.get(label) ? Infinity : FIRST_FAILURES, rest = failures.slice(count);
  const showRest = el("button", { type: "button", click: expand }, `Show ${countOf(rest, "more ")}`);
  function expand() {
    place.set({ [label]: true });
    showRest.replaceWith(...rest.map(card));
  }
  return el("section", { "aria-label": label }, failures.slice(0, count).map(card), rest.length > 0 && showRest);
}

function testTable(tests) {
  const columns = TEST_COLUMNS.map(([name, ...column]) => tests.some((test) => test[name]) && column);
  const sorted = ({ column, descending }) => address.update({ sort: `${descending ? "-" : ""}${TEST_COLUMNS[column][0]}` });
  // Ties keep the order that listedTests gives them.
  const listed = new Set(tests), rows = run.tests.filter((test) => listed.has(test));
  return labelledTable(columns, rows, { sort: currentSort(), sorted });
}

/** A search narrows the rows and columns. The counts, and what is uncovered, are always those of the whole run. */
function coverageGrid(tests, isAll) {
  const featuresOf = (some) => totals(some.flatMap((test) => test.features.map((feature) => [feature, 1])));
  const features = featuresOf(tests).map(([name]) => name);
  if (!features.length) return el("p.muted", "These tests name no features. The built-in trainer's tests take them from their overrides.");
  const passing = new Map(featuresOf(run.tests.filter((test) => test.status === "passed" && !test.marks["fake world"])));
  const uncovered = features.filter((feature) => !passing.has(feature));
  const column = (feature) => [
    [el("span", feature), el(`div.${passing.has(feature) ? "" : "bad.toned"}`, passing.get(feature) ?? 0)],
    "cell",
    (test) => test.features.includes(feature) && el(`span.toned.${test.status}`, { title: `${test.name}, ${feature}: ${test.status}` }, MARKS[test.status]),
  ];
  const marks = [...groupBy(new Set(tests.map((test) => test.status)), (status) => MARKS[status])];
  return el("div.coverage",
    uncovered.length > 0 && el("p.notice", `No passing test of this run covers ${uncovered.join(", ")}.`),
    el("div.legend", marks.map(([mark, names]) => el("span", el(`span.toned.${names[0]}`, mark), ` ${names.join(" or ")}`))),
    table([[isAll ? "Passing tests" : "Passing tests in the whole run", "", testLink], ...features.map(column)], tests.toSorted((a, b) => a.index - b.index)));
}

function runTimeline(tests, isAll) {
  const references = isAll ? run.references : [];
  const lane = (owner, label, tone) => ({
    label,
    spans: [{ start: owner.started, length: owner.seconds, background: `var(--${tone})`, title: `${owner.name}: ${owner.status ?? "reference"}, ${duration(owner.seconds)}` }],
  });
  const lanes = [
    ...tests.filter((test) => test.started != null).map((test) => lane(test, testLink(test), TONES[test.status])),
    ...references.map((reference) => lane(reference, el("span.muted", { title: reference.name }, breakable(reference.name)), "c0")),
  ].sort((a, b) => a.spans[0].start - b.spans[0].start);
  if (!lanes.length) return el("p.muted", "None of these tests started in this run.");
  const kinds = [["passed", "good"], ["failed or timed out", "bad"], ["inconclusive, flaky or interrupted", "warn"], ["failed as expected", "rest"], ["reference", "c0"]];
  const used = new Set(lanes.map((one) => one.spans[0].background));
  return [legend(kinds.map(([text, tone]) => [text, `var(--${tone})`]).filter(([, background]) => used.has(background))), timeline(lanes)];
}

function artifactSizes(tests, isAll) {
  const owners = [...tests, ...(isAll ? run.references : [])].filter(bytesOf).sort((a, b) => bytesOf(b) - bytesOf(a));
  if (!owners.length) return el("p.muted", "These tests left no files.");
  const kinds = totals(owners.flatMap((owner) => Object.entries(owner.bytes)));
  const bar = (owner) => stackedBar(kinds.map(([kind], index) => [kind, owner.bytes[kind], color(index)]), bytesOf(owners[0]), size);
  return [
    facts({
      "Listed tests": !isAll && size(sum(owners.map(bytesOf))),
      "All artifacts of this run": size(sum([...run.tests, ...run.references].map(bytesOf))),
    }),
    legend(kinds.map(([kind, bytes], index) => [`${kind} ${size(bytes)}`, color(index)])),
    table([
      ["Test", "wide.name", (owner) => (owner.status ? testLink(owner) : el("span.muted", breakable(owner.name), " (reference)"))],
      ["Size", "number.tight", (owner) => size(bytesOf(owner))],
      ["By kind", "", bar],
    ], owners, { limit: 60 }),
  ];
}
