// The curves of the tests whose numerics changed. The rest of compare.html needs no script.

document.getElementById("pairs").before(...embedded("curves").map((test) => {
  const chart = (title, key) => overlayChart(title, (step) => step[key], ["new", test.new], ["old", test.old], test.first[key], { markLabel: "first differs at step" });
  return el("section.card", el("h2", test.link ? el("a", { href: test.link }, test.name) : test.name), guarded(() => el("div.charts", chart("Loss", "loss"), chart("Gradient norm", "grad_norm"))));
}));
document.querySelectorAll("td a:not(.aside)").forEach((link) => fill(link, breakable(link.textContent)));
document.querySelectorAll(".scroll").forEach(watchOverflow);
setUpThemes();
