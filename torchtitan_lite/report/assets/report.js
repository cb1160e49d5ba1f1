// Addresses and keys. `#test=NAME` is a test, `#view=coverage` a tab of the overview.

const run = embedded("run"), view = document.getElementById("view"), overviewTitle = document.title;
const overview = createOverview(run);
let position = -1, overviewScroll = 0, overviewFocus;

function route() {
  const address = new URLSearchParams(location.hash.slice(1));
  if (overview.node.isConnected) [overviewScroll, overviewFocus] = [scrollY, document.activeElement];
  position = run.tests.findIndex((test) => test.name === address.get("test"));
  closeCharts();
  if (position >= 0) {
    const test = run.tests[position];
    document.title = `${test.name}: ${test.status} · titan-test`;
    fill(view, testView(test, run.tests[position - 1], run.tests[position + 1]));
    view.querySelector("h1").focus();
    scrollTo(0, 0);
    return;
  }
  document.title = overviewTitle;
  overview.open(address.get("view"));
  if (!overview.node.isConnected) {
    fill(view, overview.node);
    overviewFocus?.focus({ preventScroll: true });
    scrollTo(0, overviewScroll);
  }
}

function go(address) {
  history.pushState(null, "", address);
  route();
}

addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.matches("input")) return;
  const neighbour = run.tests[position + { j: 1, k: -1 }[event.key]];
  if (neighbour) go(testAddress(neighbour));
  if (position >= 0 && ["Escape", "/"].includes(event.key)) go("#");
  if (event.key === "/") {
    event.preventDefault();
    overview.search.focus();
  }
});
addEventListener("hashchange", route);
history.scrollRestoration = "manual";
setUpThemes();
route();
