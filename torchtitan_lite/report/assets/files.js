// A test's logs, and links to the rest of its folder.

const fileLink = (path, text = path) => el("a", { href: `./${path.split("/").map(encodeURIComponent).join("/")}` }, text);

function logsPanel(test, logs) {
  if (!logs.length) return null;
  const severalRuns = logs.some((log) => log.run > 1), content = el("div");
  const hasError = (log) => log.first_error != null, blamed = (log) => test.culprit_ranks.includes(log.rank);
  const lastRun = logs.filter((log) => log.run === logs.at(-1).run);
  const first = lastRun.find(blamed) ?? lastRun.find(hasError) ?? lastRun[0];
  const label = (log) => [`${severalRuns ? `run ${log.run}, ` : ""}rank ${log.rank}`, hasError(log) && el("span.bad.toned", { title: "has an error" }, " ✕")];
  return [choices("Rank", logs.map(label), logs.indexOf(first), (index) => fill(content, logView(logs[index]))), content];
}

function logView(log) {
  if (log.problem) return el("p.notice", `${log.path}: ${log.problem}`);
  const source = meta(fileLink(log.path), size(log.bytes), log.first_error != null && `first error at line ${log.first_error}`);
  if (!log.parts.length) return [source, el("p.muted", log.bytes ? "To keep this page small, this log is only linked." : "This rank printed nothing.")];
  const lines = log.parts.map((part, index) => [
    index > 0 && el("div.gap", "left out here; the file has the rest"),
    part.text.split("\n").map((text, offset) =>
      el(`div.${part.line + offset === log.first_error ? "first-error" : ""}`, { "data-line": part.line + offset }, el("span", text))),
  ]);
  const pane = el("div.log", { tabindex: 0, role: "region", "aria-label": log.path }, lines);
  // Nothing can scroll before it is laid out.
  requestAnimationFrame(() => {
    const error = pane.querySelector(".first-error");
    pane.scrollTop = error ? error.offsetTop - 60 : pane.scrollHeight;
  });
  return [source, pane];
}

function filesPanel(groups) {
  const listing = (group) => [
    el("ul.files.mono",
      el("li", fileLink(`${group.path}/`)),
      group.files.map((file) => el("li.inner", fileLink(`${group.path}/${file}`, file))),
      group.has_more && el("li.inner.muted", "and more")),
    group.hint && el("p.muted", group.hint),
    group.command && command(group.command),
  ];
  return groups.length > 0 && el("dl.groups", groups.map((group) => [
    el("dt", group.title),
    el("dd", group.problem ? el("p.notice", `${group.path}: ${group.problem}`) : listing(group)),
  ]));
}
