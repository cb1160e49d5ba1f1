// A test's logs, and links to the rest of its folder.

const fileLink = (path, text = path) => el("a", { href: `./${path.split("/").map(encodeURIComponent).join("/")}` }, text);

function logsPanel(test, logs) {
  if (!logs.length) return null;
  const severalJobs = logs.some((log) => log.run > 1), content = el("div"), { job = logs.at(-1).run, rank } = address.read();
  const hasError = (log) => log.error_line != null, blamed = (log) => test.culprit_ranks.includes(log.rank);
  const lastJob = logs.filter((log) => log.run === logs.at(-1).run);
  const addressed = logs.find((log) => log.run === Number(job) && String(log.rank) === rank);
  const first = addressed ?? lastJob.find(blamed) ?? lastJob.find(hasError) ?? lastJob[0];
  const label = (log) => [`${severalJobs ? `job ${log.run}, ` : ""}rank ${log.rank}`, hasError(log) && el("span.bad.toned", { title: "has an error" }, " ✕")];
  function show(index, byUser) {
    if (byUser) address.update({ job: severalJobs && logs[index].run, rank: logs[index].rank });
    fill(content, logView(logs[index]));
  }
  return [choices("Rank", logs.map(label), logs.indexOf(first), show), content];
}

function logView(log) {
  if (log.problem) return el("p.notice", `${log.path}: ${log.problem}`);
  const source = meta(fileLink(log.path), size(log.bytes), log.error_line != null && `error at line ${log.error_line}`);
  if (!log.parts.length) return [source, el("p.muted", log.bytes ? "To keep this page small, this log is only linked." : "This rank printed nothing.")];
  const lines = log.parts.map((part, index) => [
    index > 0 && el("div.gap", "Lines are left out here; the file has them all."),
    part.text.split("\n").map((text, offset) =>
      el(`div.${part.line + offset === log.error_line ? "error-line" : ""}`, { "data-line": part.line + offset }, el("span", text))),
  ]);
  const remember = () => pane.isConnected && place.set({ [log.path]: pane.scrollTop });
  const pane = el("div.log", { tabindex: 0, role: "region", "aria-label": log.path, scrollend: remember }, lines);
  // Nothing can scroll before it is laid out. The exception goes low in the pane, below its traceback.
  requestAnimationFrame(() => {
    const error = pane.querySelector(".error-line");
    const above = error && Math.max(20, Math.min(0.7 * pane.clientHeight, pane.clientHeight - error.offsetHeight - 20));
    pane.scrollTop = place.get(log.path) ?? (error ? error.offsetTop - above : pane.scrollHeight);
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
