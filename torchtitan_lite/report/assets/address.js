// The state of the view. The address holds what a link should share: `#test=NAME&rank=1&theme=dark`.
// The history entry holds what only Back and a reload need: scroll offsets, and what was expanded.

const address = {
  // A test may be named `fsdp+cp`, so `+` is not a space here.
  read: (hash = location.hash) => Object.fromEntries(new URLSearchParams(hash.slice(1).replaceAll("+", "%2B"))),

  /** Empty values are left out. */
  format(values) {
    const given = Object.entries(values).filter(([, value]) => value || value === 0);
    return `#${new URLSearchParams(given)}`.replaceAll("+", "%20").replaceAll("%2B", "+");
  },

  /** Changes the current history entry, and draws nothing. */
  update: (changes) => history.replaceState(history.state ?? {}, "", address.format({ ...address.read(), ...changes })),
};

const place = {
  get: (key) => history.state?.[key],
  set: (changes) => history.replaceState({ ...history.state, ...changes }, ""),
};

/** The theme is the address's, or else the system's. */
function setUpThemes() {
  const button = document.getElementById("theme"), root = document.documentElement;
  const system = matchMedia("(prefers-color-scheme: dark)");
  const isDark = () => (root.dataset.theme ? root.dataset.theme === "dark" : system.matches);
  function apply(theme) {
    if (["light", "dark"].includes(theme)) root.dataset.theme = theme;
    address.update({ theme: root.dataset.theme });
    button.textContent = isDark() ? "Light theme" : "Dark theme";
    for (const link of document.querySelectorAll('a[href*=".html#"]')) link.hash = address.format({ ...address.read(link.hash), theme: root.dataset.theme });
    repaintCharts();
  }
  button.addEventListener("click", () => apply(isDark() ? "light" : "dark"));
  system.addEventListener("change", () => apply());
  // Back does not undo a change of theme. Only a newly typed address, which has no state yet, sets it.
  addEventListener("popstate", (event) => apply(event.state ? null : address.read().theme));
  button.hidden = false;
  apply(address.read().theme);
}
