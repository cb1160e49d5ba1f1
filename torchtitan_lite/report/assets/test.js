// One test's page.

const findPanel = (title) => [...document.querySelectorAll("section.card")].find((panel) => title && panel.ariaLabel === title);

/** A meaning that holds its label would stutter after it. */
const markNote = (label, meaning) => el("p.muted", meaning.includes(label) ? meaning[0].toUpperCase() + meaning.slice(1) : [el("b", label), `: ${meaning}`]);

/** `siblings` are the tests that Previous and Next lead to. */
function testView(entry, siblings) {
  const position = siblings.indexOf(entry);
  const link = (test, text, rel) => test && el("a", { href: testAddress(test), rel, title: test.name }, text);
  return el("div",
    el("nav.row.spread",
      el("a", { href: "#" }, "← Overview"),
      meta(link(siblings[position - 1], "Previous", "prev"), `${position + 1} of ${siblings.length}`, link(siblings[position + 1], "Next", "next"))),
    el("h1", { tabindex: -1 }, breakable(entry.name), " ", badge(entry.status), markBadges(entry)),
    entry.earlier && el("p.notice", `This result is ${entry.earlier}. The latest run left this test out.`),
    entry.description && el("p", entry.description),
    Object.entries(entry.marks).filter(([, meaning]) => meaning !== entry.cause).map(([label, meaning]) => markNote(label, meaning)),
    guarded(() => testPanels(entry, embedded(`test-${entry.index}`))));
}

function testPanels(entry, { test, logs, files, step_count: stepCount, findings = [], lints = [] }) {
  test.findings = findings;
  const checks = { Checks: () => checksPanel(test) }, training = { Training: () => trainingPanel(test, stepCount) };
  const parts = {
    Diagnosis: () => diagnosisPanel(test),
    Change: () => changePanel(test),
    Layers: () => layersPanel(test),
    Lints: () => lintsPanel(lints),
    ...(test.divergence ? { ...training, ...checks } : { ...checks, ...training }),
    Compile: () => compilePanel(test),
    "Cache waits": () => cacheWaitsPanel(test),
    Profile: () => profilePanel(test),
    Logs: () => logsPanel(test, logs),
    Reproduce: () => reproducePanel(test),
    Files: () => filesPanel(files),
  };
  const panels = Object.entries(parts).flatMap(([title, draw]) => {
    const content = guarded(draw);
    return content ? [el("section.card", { "aria-label": title, tabindex: -1 }, el("h2", title), content)] : [];
  });
  const jump = (panel) => (event) => {
    event.preventDefault();
    address.update({ section: panel.ariaLabel });
    panel.scrollIntoView();
    panel.focus({ preventScroll: true });
  };
  return [
    guarded(() => testFacts(entry, test)),
    guarded(() => verdictCard(entry, test)),
    notices(entry.warnings),
    panels.length > 1 && el("nav.tabs.sticky", { "aria-label": "Parts of this test" },
      panels.map((panel) => el("a", { href: address.format({ test: entry.name, section: panel.ariaLabel }), click: jump(panel) }, panel.ariaLabel))),
    panels,
  ];
}

function testFacts(entry, { jobs, peak_memory_mb: memory, collectives_per_step: collectives }) {
  // A flag and its values read as one override.
  const chips = (job) => job.overrides.join(" ").split(/ (?=--)/).map((text) => el("span.chip", text));
  return [
    meta(
      plural(entry.ngpu, "rank"),
      entry.seconds > 0 && wallTime(entry.seconds),
      memory > 0 && `peak memory ${size(memory * 1e6)} (${entry.device === "cpu" ? "without torch's import" : `allocated on the ${entry.device === "simulated" ? "simulated " : ""}GPU`})`,
      collectives > 0 && `${plural(collectives, "collective")} a step`,
      entry.source,
      [...new Set([...entry.features, ...entry.tags])].join(", ")),
    entry.observed && el("div.row.overrides", el("span.muted", "Observed"), entry.observed.split(", ").map((text) => el("span.chip", text))),
    jobs.map((job, index) => job.overrides.length > 0 &&
      el("div.row.overrides", el("span.muted", jobs.length > 1 ? `Job ${index + 1}` : "Overrides"), chips(job))),
  ];
}

function verdictCard(entry, { divergence, attempts, culprit_ranks: culprits, diagnosis, findings }) {
  const cause = entry.cause || (entry.status === "interrupted" && "The run ended before this test finished.");
  if (!cause) return null;
  const blamed = culprits.length ? culprits : diagnosis?.culprit_ranks ?? [];
  const errorLabel = run.estimated.includes(divergence?.quantity) ? "Estimated error at that step" : "Error at that step";
  return el(`article.card.failure.${entry.status}`,
    el("p.cause", prose(findings[0]?.what ?? cause)),
    findings.map((finding, index) => (index ? details(`Also: ${finding.what}`, findingFields(finding)) : findingFields(finding))),
    entry.accept && el("p.muted", entry.accept),
    // A result of an earlier release has no findings.
    !findings.length && divergence?.pattern && !entry.cause.includes(divergence.pattern) && el("p", divergence.pattern),
    !findings.length && facts({
      "First bad step": divergence?.step,
      "First wrong module": divergence?.module,
      Quantity: divergence?.quantity,
      Parameter: divergence?.parameter,
      [errorLabel]: divergence?.error != null && errorOf(divergence.quantity, divergence.error),
      Tolerance: divergence?.error != null && toleranceText(divergence.tolerance),
      Kind: diagnosis?.kind.replaceAll("_", " "),
      Culprit: blamed.length > 0 && rankList(blamed),
      Phase: diagnosis?.phase,
    }),
    divergence?.stage && stageStrip(divergence),
    attempts.map((attempt, index) => el("p", badge(attempt.status), ` Attempt ${index + 1}, ${duration(attempt.seconds)}: `, attempt.reason)),
    entry.status !== "skipped" && entry.rerun && command(entry.rerun));
}

function findingFields({ fields, name, check }) {
  const rows = [...groupBy(fields, ([label]) => label)].map(([label, items]) => [el("dt", label), items.map(([, text]) => el("dd", prose(text)))]);
  return [rows.length > 0 && el("dl.finding", rows), explained(name in run.explanations ? name : check)];
}

/** The stages of the first bad step, in the order in which they run. */
function stageStrip({ step, stage }) {
  const first = run.stages.indexOf(stage);
  const item = (name, index) => el(`li.${index < first ? "earlier-stage" : index > first ? "muted" : "bad.toned"}`, { "aria-current": index === first ? "step" : null }, name);
  return [el("p.muted", `The first stage of step ${step} that differs:`), el("ol.stages", { "aria-label": "Stages" }, run.stages.map(item))];
}

const explained = (name) => run.explanations[name] && details(`About ${name}`, el("div.manual", manualText(run.explanations[name])));

function diagnosisPanel({ diagnosis }) {
  if (!diagnosis) return null;
  const { kind, first_error: firstError, collectives, culprit_ranks: culprits } = diagnosis;
  const blamed = (group) => group.ranks.some((rank) => culprits.includes(rank));
  // The traceback of a crash is the culprit's stack.
  const stacks = diagnosis.stacks.filter((group) => !(kind === "crash" && firstError?.startsWith("Traceback") && blamed(group)));
  if (!firstError && !stacks.length && !collectives.length) return null;
  const shortened = (frame) => frame.replace(/^.*\/((site|dist)-packages|lib\/python3\.\d+)\//, "");
  const isLibrary = (frame) => /(site|dist)-packages\/|\/lib\/python3|^<frozen|^torch\/|torchtitan_lite\/(probe|launch|compat)\//.test(frame);
  const group = (one) => el("div",
    el("p", el("b", rankList(one.ranks)), " ", blamed(one) && badge("bad", "culprit")),
    el("pre", one.frames.map((frame) => el(isLibrary(frame) ? "span.muted" : "b", { title: frame }, shortened(frame)))));
  return [
    firstError && [el("h3", "First error"), el("pre", firstError.trimEnd())],
    collectives.length > 0 && [el("h3", "Each rank's last collective"), labelledTable([
      ["Rank", "tight.named", (last) => last.rank],
      ["Operation", "tight", (last) => el("code", last.operation)],
      ["State", "tight", (last) => (last.finished ? "finished" : el("span.warn.toned", "waiting"))],
      ["Number", "number.tight", (last) => last.sequence],
      ["Group", "named", (last) => last.group],
      ["Sizes", "mono.named", (last) => last.sizes],
    ], collectives, { limit: 16, tone: (last) => (culprits.includes(last.rank) ? "bad" : "") })],
    stacks.length > 0 && [
      el("h3", "Stacks ", el("span.muted", "(innermost call last)")),
      el("div.stacks", stacks.toSorted((a, b) => blamed(b) - blamed(a)).map(group)),
    ],
  ];
}

/** Where the training first differs from the old side, and the lines of the diff that had run by then. */
function changePanel({ change }) {
  if (change?.step == null) return null;
  function diff({ removed, added }) {
    const indent = Math.min(...[...removed, ...added].filter((text) => text.trim()).map((text) => text.search(/\S/)));
    const lines = (sign, tone, texts) => texts.map((text) => el(`div.toned.${tone}`, `${sign} ${text.slice(indent)}`));
    return el("pre.diff", lines("−", "bad", removed), lines("+", "good", added));
  }
  return [
    facts({
      "First step": change.step,
      Stage: change.stage,
      Module: change.module && change.module + (change.module_class ? ` (${change.module_class})` : ""),
      Setting: change.setting,
    }),
    change.lines.map((hunk) => [
      el("h3", el("code", `${hunk.file}:${hunk.line}`), " ", el("span.muted", hunk.scope)),
      hunk.removed.length + hunk.added.length > 0 && diff(hunk),
    ]),
  ];
}

function lintsPanel(lints) {
  return lints.length > 0 && el("div.stacked", table([
    ["Lint", "tight", (lint) => badge("warn", lint.name)],
    ["Detail", "prose", (lint) => [prose(lint.what), findingFields(lint)]],
  ], lints));
}

// The checks that use another check's comparison.
const COMPARISONS_OF = { restored: ["resume"], loss: ["matches", "resume"], "lint:random_state": ["resume"], "lint:split_dependent": ["matches", "microbatches"] };

/** The jobs beyond the test's own that a check rests on. */
function experimentOf({ name }, comparisons) {
  if (/^lint:(\w+_leak|uninitialized_weights)$/.test(name)) return "perturbation";
  const comparison = (COMPARISONS_OF[name] ?? [name]).map((check) => comparisons.find((one) => one.check === check)).find(Boolean);
  return comparison && `against ${comparison.reference}`;
}

function checksPanel({ checks, comparisons }) {
  const experiment = (check) => experimentOf(check, comparisons), hasExperiment = (check) => Boolean(experiment(check));
  const stepsText = ({ steps }) => `${steps.length > 1 || steps[0][0] < steps[0][1] ? "steps" : "step"} ${steps.slice(0, 4).map(range).join(", ")}${steps.length > 4 ? ", …" : ""}`;
  const range = ([first, last]) => (first < last ? `${first}–${last}` : first);
  const urgency = (check) => (check.passed === false ? 3 : check.passed ? 0 : check.required ? 2 : 1);
  const outcome = (check) => (check.passed ? badge("passed") : check.passed === false ? badge("failed") : badge(check.required ? "warn" : "neutral", "not checked"));
  return checks.length > 0 && el("div.stacked", table([
    ["Result", "tight", outcome],
    ["Check", "tight", (check) => el("b", check.name)],
    checks.some(hasExperiment) && ["Experiment", "name", experiment],
    checks.some((check) => check.steps.length) && ["Found right", "tight.named", (check) => check.steps.length > 0 && stepsText(check)],
    ["Detail", "prose", (check) => [prose(check.detail.replace(/^not checked: /, "")), !check.passed && explained(check.name)]],
  ], checks.toSorted((a, b) => urgency(b) - urgency(a) || hasExperiment(b) - hasExperiment(a))));
}

function reproducePanel({ rerun, jobs }) {
  if (!rerun && !jobs.length) return null;
  const exits = (job) => job.exit_codes.some(Boolean) && `exit code${job.exit_codes.length > 1 ? "s" : ""} ${job.exit_codes.map((code) => code ?? "–").join(", ")}`;
  return [
    rerun && [el("h3", "With its checks"), command(rerun)],
    jobs.map((job, index) => [
      el("h3", jobs.length > 1 ? `Job ${index + 1} of ${jobs.length} under plain torchrun` : "Under plain torchrun"),
      job.command && command(job.command),
      meta(job.launcher && `ran under the ${job.launcher} launcher`, job.seconds > 0 && wallTime(job.seconds), exits(job)),
    ]),
  ];
}
