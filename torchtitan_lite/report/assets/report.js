// Navigation: draws the view that the address names.

// These stay in the address from one view to the next.
const KEPT_KEYS = ["view", "q", "status", "sort", "theme"];

const run = embedded("run"), view = document.getElementById("view"), overviewTitle = document.title;
let current, overviewPlace = {};

function findTest(name) {
  const named = (wanted) => [...run.tests, ...run.earlier].find((test) => test.name === wanted);
  // Pages of the first release wrote a space as `+`.
  return name == null ? null : named(name) ?? named(name.replaceAll("+", " "));
}

/** The tests that Next, Previous, `j` and `k` step through. */
function siblings(test) {
  const listed = listedTests();
  return test?.earlier ? run.earlier : !test || listed.includes(test) ? listed : run.tests;
}

function route() {
  const previous = current, { test: name, section, view: tab } = address.read();
  current = findTest(name);
  closeCharts();
  if (current) {
    document.title = `${current.name}: ${current.status} · titan-test`;
    fill(view, testView(current, siblings(current)));
    view.querySelector("h1").focus({ preventScroll: true });
  } else {
    document.title = overviewTitle;
    fill(view, name != null && el("p.notice", { role: "alert" }, `This report has no test named "${name}".`), overview());
  }
  // The last link is the one in the list. A failure's card has one too.
  const links = !current && previous ? [...view.querySelectorAll("a")].filter((link) => link.getAttribute("href") === testAddress(previous)) : [];
  const left = place.get("in a card") ? links[0] : links.at(-1);
  left?.focus({ preventScroll: true });
  const top = place.get("top"), panel = current ? findPanel(section) : tab && name == null && view.querySelector(".tabs");
  function restore() {
    top == null && panel ? panel.scrollIntoView() : scrollTo(0, top ?? 0);
    view.querySelectorAll(".scroll").forEach((pane, index) => pane.scrollTo(...(place.get("panes")?.[index] ?? [0, 0])));
    left?.scrollIntoView({ block: "nearest" });
  }
  restore();
  // Charts get their final height a frame after their width is known.
  const hash = location.hash, restored = scrollY;
  requestAnimationFrame(() => requestAnimationFrame(() => requestAnimationFrame(() => location.hash === hash && scrollY === restored && restore())));
}

function savePlace() {
  const panes = [...view.querySelectorAll(".scroll")].map((pane) => [pane.scrollLeft, pane.scrollTop]);
  place.set({ top: scrollY, panes, "in a card": Boolean(document.activeElement?.closest("article")) });
  if (!current) overviewPlace = history.state;
}

/** Opens a link's target in a new history entry. */
function go(hash) {
  savePlace();
  const here = address.read(), target = address.read(hash), isTab = !current && "view" in target;
  const kept = Object.fromEntries(KEPT_KEYS.map((key) => [key, here[key]]));
  history.pushState("test" in target ? {} : { ...overviewPlace, ...(isTab && { panes: [] }) }, "", address.format({ test: target.test, ...kept, ...target }));
  route();
  if (isTab) view.querySelector(".tabs [aria-current]").focus({ preventScroll: true });
}

addEventListener("click", (event) => {
  const link = event.target.closest("a");
  if (!link || event.defaultPrevented || event.ctrlKey || event.metaKey || event.shiftKey) return;
  if (!link.getAttribute("href").startsWith("#")) return savePlace();
  event.preventDefault();
  go(link.getAttribute("href"));
});

addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.matches("input")) return;
  if (event.key === "j" || event.key === "k") {
    const tests = siblings(current), neighbour = tests[tests.indexOf(current) + (event.key === "j" ? 1 : -1)];
    if (neighbour) go(testAddress(neighbour));
  }
  if (current && ["Escape", "/"].includes(event.key)) go("#");
  if (event.key === "/") {
    event.preventDefault();
    view.querySelector("input").focus();
  }
});

// Browsers limit how often the history may change, so save once scrolling has stopped.
let pendingSave;
addEventListener("scroll", () => {
  clearTimeout(pendingSave);
  pendingSave = setTimeout(savePlace, 200);
}, { capture: true });
addEventListener("popstate", route);
history.scrollRestoration = "manual";
setUpThemes();
route();
