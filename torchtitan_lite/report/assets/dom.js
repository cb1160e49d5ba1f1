// Building blocks. Text reaches the page only as text nodes and attribute values, never as markup.

const UNPRINTABLE = /\x1b\[[0-9;?]*[A-Za-z]|[\u202a-\u202e\u2066-\u2069]/g;

/** el("a.muted", {href}, ...children): the attributes are optional; null, false and "" children are left out. */
function el(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  if (classes.length) node.className = classes.join(" ").trim();
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "style") for (const key in value) node.style.setProperty(key, value[key]);
    else if (typeof value === "function") node.addEventListener(name, value);
    else if (value != null) node.setAttribute(name, value);
  }
  return fill(node, children);
}

function fill(node, ...children) {
  node.replaceChildren();
  for (const child of children.flat(Infinity)) {
    if (child instanceof Node) node.append(child);
    else if (child || child === 0) node.append(String(child).replace(UNPRINTABLE, ""));
  }
  return node;
}

const embedded = (id) => JSON.parse(document.getElementById(id).textContent);
const sum = (values) => values.reduce((total, value) => total + value, 0);
const largest = (values) => values.reduce((most, value) => Math.max(most, value), 0);
const plural = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const percent = (share) => `${(100 * share).toFixed(1)}%`;
const number = (value) => (value == null ? "–" : String(Number(value.toPrecision(7))));
const twoDigits = (value) => (value >= 1e-4 && value < 1e5 ? String(Number(value.toPrecision(2))) : value.toExponential(1).replace(".0e", "e"));
// A percentage, as in the messages.
const errorText = (value) => (value == null ? "not finite" : value ? `${twoDigits(Number((100 * value).toPrecision(2)))}%` : "0");
const toleranceText = (value) => (value ? errorText(value) : "bit for bit");
const color = (index) => `var(${index < 8 ? `--c${index}` : "--rest"})`;

function duration(seconds) {
  if (!seconds) return "0 s";
  if (seconds < 0.0009995) return `${Number((seconds * 1e6).toPrecision(3))} µs`;
  if (seconds < 0.9995) return `${Number((seconds * 1e3).toPrecision(3))} ms`;
  if (seconds < 59.95) return `${seconds.toFixed(1)} s`;
  const whole = Math.round(seconds), minutes = Math.floor(whole / 60);
  return minutes < 60 ? `${minutes} min ${whole % 60} s` : `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}
const wallTime = (seconds) => (seconds < 1 ? `${seconds.toFixed(1)} s` : duration(seconds));
const micros = (us) => duration(us / 1e6);

function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log10(Math.max(bytes, 1)) / 3));
  return `${Number((bytes / 1000 ** power).toPrecision(3))} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

function rankList(ranks) {
  const ordered = [...new Set(ranks)].sort((a, b) => a - b), runs = [];
  for (const rank of ordered) runs.at(-1)?.at(-1) === rank - 1 ? runs.at(-1).push(rank) : runs.push([rank]);
  const parts = runs.map((run) => (run.length > 2 ? `${run[0]}–${run.at(-1)}` : run.join(", ")));
  return `rank${ordered.length === 1 ? "" : "s"} ${parts.join(", ")}`;
}

function groupBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    groups.has(key) ? groups.get(key).push(item) : groups.set(key, [item]);
  }
  return groups;
}

/** Adds up [name, amount] pairs by name, largest first. */
function totals(pairs) {
  const added = [...groupBy(pairs, ([name]) => name)].map(([name, group]) => [name, sum(group.map((pair) => pair[1]))]);
  return added.filter(([, amount]) => amount > 0).sort((a, b) => b[1] - a[1]);
}

const badge = (tone, text = tone) => el(`span.status.${tone}`, text);
const notices = (texts) => texts.map((text) => el("p.notice", text));
const meta = (...items) => el("div.meta", items.filter(Boolean).map((item) => el("span", item)));
const legend = (entries) => el("div.legend", entries.map(([text, background]) => el("span", el("i", { style: { background } }), text)));

/** Back and a reload find it as it was left. */
function details(summary, ...content) {
  const key = `open: ${summary}`, remember = (event) => place.set({ [key]: !event.target.parentNode.open });
  return el("details", { open: place.get(key) ? "" : null }, el("summary", { click: remember }, summary), content);
}

// Marks an element whose content is wider than it is, so that the style can say that there is more.
const overflowObserver = new ResizeObserver((entries) => requestAnimationFrame(() => {
  for (const { target } of entries) {
    const pane = target.closest(".scroll");
    if (!pane?.isConnected) {
      overflowObserver.unobserve(target);
      continue;
    }
    pane.classList.toggle("overflows", pane.scrollWidth > pane.clientWidth + 1);
    // The browser then keeps a focused link clear of a sticky header.
    pane.style.scrollPaddingTop = `${pane.querySelector("thead")?.offsetHeight ?? 0}px`;
  }
}));

function watchOverflow(pane) {
  [pane, pane.firstElementChild].forEach((node) => overflowObserver.observe(node));
  return pane;
}
const scrollPane = (content) => watchOverflow(el("div.scroll", content));

/** The paragraphs, tables, code and emphasis of the manual's Markdown. */
function manualText(markdown) {
  const inline = (text) => text.split(/(`[^`]+`|\*\*.+?\*\*)/).map((part, index) => (index % 2 ? (part[0] === "`" ? el("code", part.slice(1, -1)) : el("b", part.slice(2, -2))) : part));
  function block(text) {
    if (text.startsWith("```")) return el("pre", text.split("\n").slice(1, -1).join("\n"));
    if (text.startsWith("- ")) return el("ul", text.slice(2).split("\n- ").map((item) => el("li", inline(item))));
    if (!text.startsWith("|")) return el("p", inline(text));
    const [head, , ...rows] = text.split("\n").map((row) => row.split("|").slice(1, -1).map((cell) => cell.trim()));
    return table(head.map((title, index) => [title, index ? "prose.named" : "prose", (row) => inline(row[index])]), rows);
  }
  return markdown.match(/```[^]*?```|[^\n](?:[^\n]|\n(?!\n))*/g).map(block);
}

/** A browser may break a line inside `1.5e-07`. */
const prose = (text = "") => text.split(/(\d[\d.]*e[-+]\d+)/).map((part, index) => (index % 2 ? el("span.figure", part) : part));

/** A long name then breaks between its words, and not inside one. */
const breakable = (name) => name.split(/(?<=[a-z\d][_.+@/])(?=[a-z\d])/i).flatMap((part, index) => (index ? [el("wbr"), part] : [part]));

function facts(entries) {
  const known = Object.entries(entries).filter(([, value]) => value || value === 0);
  return known.length > 0 && el("dl.facts", known.map(([name, value]) => el("div", el("dt", name), el("dd", value))));
}

function command(text) {
  // A browser would break a line inside `--flag`.
  const code = el("pre", text.split(/(\s+)/).map((word) => (word.trim() ? el("span", word) : word)));
  const button = el("button", { type: "button", "aria-live": "polite", click: copy }, "Copy");
  async function copy() {
    let copied = true;
    try {
      await navigator.clipboard.writeText(code.textContent);
    } catch {
      // Pages on plain HTTP have no clipboard API.
      getSelection().selectAllChildren(code);
      copied = document.execCommand("copy");
    }
    button.textContent = copied ? "Copied" : "Selected";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  }
  return el("div.command", code, button);
}

/** A bar of [label, amount, background] parts, where `full` is the whole width. */
function stackedBar(parts, full, format) {
  const part = ([label, amount, background]) =>
    el("span", { title: `${label}: ${format(amount)}`, style: { background, width: `${(97 * amount) / full}%` } });
  return el("div.stack", parts.filter(([, amount]) => amount > 0).map(part));
}

/** Buttons of which one is pressed. `choose(index, byUser)` is called at first with `chosen`. */
function choices(label, texts, chosen, choose) {
  const buttons = texts.map((text, index) => el("button", { type: "button", click: () => press(index, true) }, text));
  function press(pressed, byUser) {
    buttons.forEach((button, index) => button.setAttribute("aria-pressed", index === pressed));
    choose(pressed, byUser);
  }
  press(chosen);
  return el("div.row", { role: "group", "aria-label": label }, buttons);
}

/** A sort is {column, descending}, where `column` is an index. Rows without a key come last. */
function sortRows(rows, columns, sort) {
  const key = columns[sort?.column]?.[3];
  if (!key) return rows;
  const order = (a, b) => (a == null) - (b == null) || ((a > b) - (a < b)) * (sort.descending ? -1 : 1);
  return rows.toSorted((a, b) => order(key(a), key(b)));
}

/** Columns are [title, classes, cell(row), sortKey(row)?]; a false one is left out. `sorted` is told of each new sort. */
function table(columns, rows, { limit = Infinity, tone = () => "", sort, sorted } = {}) {
  const body = el("tbody"), expandedKey = `all: ${columns.map((column) => column?.[0])}`;
  const showAll = el("button", { type: "button", click: () => draw(place.set({ [expandedKey]: true })) }, `Show all ${rows.length}`);
  const head = ([title, classes, , key], index) =>
    el(`th.${classes.replace("mono", "")}`, { scope: "col" }, key ? el("button", { type: "button", click: () => sortBy(index) }, title) : title);
  const heads = columns.map((column, index) => column && head(column, index));
  const cell = ([title, classes, content], row) => el(`td.${classes}`, { "data-label": typeof title === "string" ? title : null }, content(row));
  function sortBy(column) {
    sort = { column, descending: sort?.column === column ? !sort.descending : columns[column][1].includes("number") };
    sorted?.(sort);
    draw();
  }
  function draw() {
    const shown = sortRows(rows, columns, sort).slice(0, place.get(expandedKey) ? Infinity : limit);
    heads.forEach((one, index) => one && (one.ariaSort = index !== sort?.column ? null : sort.descending ? "descending" : "ascending"));
    fill(body, shown.map((row) => el(`tr.${tone(row)}`, columns.map((column) => column && cell(column, row)))));
    showAll.hidden = shown.length === rows.length;
  }
  draw();
  return el("div", scrollPane(el("table.data", el("thead", el("tr", heads)), body)), showAll);
}

/** In a narrow window each row is a block, with its column's title before each number and each `named` cell. */
const labelledTable = (...args) => el("div.stacked.labelled", table(...args));

/** Draws one part of a page. An error replaces only that part with a notice. */
function guarded(draw) {
  try {
    return draw();
  } catch (error) {
    return el("p.notice.undrawn", `This part could not be drawn: ${error.message}`);
  }
}
