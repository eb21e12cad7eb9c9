// Draws status.json each second. Names and messages only ever become text nodes.

/**
 * @typedef {[id: string, state: string, rows: number, unresolved: number, why: string | null]} Cell
 * @typedef {{columns: string[], rows: (string | null)[][]}} Rows
 * @typedef {{from: string | null, to: string | null, cause: string, accept: string, restate: string}} Conflict
 * @typedef {{job: string, at: number, message: string, times: number}} PastError
 * @typedef {{
 *   kind: string, table: string | null, after: string[], outcome: string | null, trouble: string | null,
 *   waiting: string | null, last_success: number | null, rows_written: number, rows_unresolved: number,
 *   backlog_rows: number, slices_pending: number, lag_seconds: number | null, pulse: number[], slices: Cell[],
 *   sweep: [done: number, planned: number, began: number] | null,
 *   tiers: Record<string, number>, tables: Record<string, Rows>, conflicts: Conflict[], rows_deleted: number
 * }} Job
 * @typedef {{now: number, jobs: [string, Job][], errors: PastError[]}} Picture
 * @typedef {Node | string | null | false} Child
 */

/** From least to most in need of a look. */
const STATES = ["done", "exhausted", "held", "waiting", "pending", "conflict"];
const MOST_CELLS = 4000;
const ROWS_SHOWN = 5;
const NODE = { width: 132, height: 28, across: 162, down: 38, letters: 14 };
const count = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format;

/** @param {Element} element @param {Record<string, string | number>} attributes @param {Child[]} children */
function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, String(value));
  for (const child of children) if (child) element.append(child);
  return element;
}

/** @param {string} tag @param {string} style @param {...Child} children */
function html(tag, style, ...children) {
  return /** @type {HTMLElement} */ (fill(document.createElement(tag), style ? { class: style } : {}, children));
}

/** @param {string} tag @param {Record<string, string | number>} attributes @param {...Child} children */
function svg(tag, attributes, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/** Leaves what has not changed alone, so that a tooltip or a selection lasts.
 * @param {Element} parent @param {Element[]} children */
function update(parent, children) {
  while (parent.children.length > children.length) parent.lastElementChild?.remove();
  children.forEach((child, at) => {
    const old = parent.children[at];
    if (!old) parent.append(child);
    else if (child.matches("article") && old.className === child.className) update(old, [...child.children]);
    else if (!old.isEqualNode(child)) old.replaceWith(child);
  });
}

/** @param {string} id */
function part(id) {
  return /** @type {HTMLElement} */ (document.getElementById(id));
}

/** @param {number} seconds */
function brief(seconds) {
  const [size, unit] = seconds < 90 ? [1, "s"] : seconds < 5400 ? [60, "m"] : seconds < 172800 ? [3600, "h"] : [86400, "d"];
  return `${Math.max(0, Math.round(seconds / size))}${unit}`;
}

/** @param {Job} job @returns {[tone: string, words: string]} */
function standing(job) {
  if (job.trouble) return ["failed", ["failed", "blocked", "locked_out", "conflict"].find((word) => word === job.outcome)?.replace("_", " ") ?? "stale"];
  if (job.outcome === "paused") return ["held", "paused"];
  if (job.waiting || !(job.outcome || job.sweep)) return ["waiting", "waiting"];
  return job.sweep || job.slices_pending ? ["pending", "working"] : ["done", "up to date"];
}

/** Each job stands one column right of the last that it comes after. @param {[string, Job][]} jobs */
function graph(jobs) {
  /** @type {Map<string, {column: number, row: number}>} */
  const places = new Map();
  const taken = new Set();
  const [edges, nodes] = [svg("g", {}), svg("g", {})];
  let [width, height] = [0, 0];
  for (const [name, job] of jobs) {
    const parents = job.after.flatMap((parent) => places.get(parent) ?? []);
    const column = Math.max(-1, ...parents.map((parent) => parent.column)) + 1;
    let row = parents.at(-1)?.row ?? 0;
    // An edge that skips a column must not run behind the job there.
    if (parents.some((parent) => parent.column < column - 1 && parent.row === row)) row++;
    while (taken.has(`${column} ${row}`)) row++;
    taken.add(`${column} ${row}`);
    places.set(name, { column, row });
    const [x, y, middle] = [column * NODE.across + 1, row * NODE.down + 1, NODE.height / 2];
    for (const parent of parents) {
      const [fromX, fromY] = [parent.column * NODE.across + NODE.width + 1, parent.row * NODE.down + 1 + middle];
      const [turn, endY] = [fromX + NODE.across - NODE.width, y + middle];
      edges.append(svg("path", { d: `M${fromX} ${fromY}C${turn - 10} ${fromY} ${fromX + 10} ${endY} ${turn} ${endY}H${x}` }));
    }
    const label = name.length > NODE.letters ? `${name.slice(0, NODE.letters - 1)}…` : name;
    const shapes = [
      svg("rect", { x, y, width: NODE.width, height: NODE.height, rx: 6 }),
      svg("circle", { cx: x + 13, cy: y + middle, r: 4 }),
      svg("text", { x: x + 23, y: y + middle + 4 }, label),
    ];
    nodes.append(svg("a", { href: `#${encodeURIComponent(name)}`, class: standing(job)[0] }, svg("title", {}, name), ...shapes));
    [width, height] = [Math.max(width, x + NODE.width + 1), Math.max(height, y + NODE.height + 1)];
  }
  return svg("svg", { width, height }, edges, nodes);
}

/** With very many slices, a cell shows the worst of its neighbours. @param {Cell[]} slices */
function heatMap(slices) {
  const map = html("div", `map ${slices.length > 400 ? "crowded" : slices.length > 60 ? "many" : ""}`);
  const step = Math.ceil(slices.length / MOST_CELLS);
  for (let at = 0; at < slices.length; at += step) {
    const worst = slices.slice(at, at + step).reduce((a, b) => (STATES.indexOf(b[1]) > STATES.indexOf(a[1]) ? b : a));
    const [id, state, rows, unresolved, why] = worst;
    const title = [`${id}: ${state}`, `${count(rows)} rows`, unresolved && `${count(unresolved)} unresolved`, why];
    map.append(fill(html("i", state), { title: title.filter(Boolean).join(", ") }, []));
  }
  return map;
}

/** @param {Cell[]} slices */
function census(slices) {
  const counts = STATES.map((state) => ({ state, found: slices.filter((slice) => slice[1] === state).length }));
  const states = counts.filter(({ found }) => found).map(({ state, found }) => `${found.toLocaleString("en")} ${state}`);
  const ends = new Set([slices[0]?.[0], slices.at(-1)?.[0]]);
  return slices.length ? `${[...ends].join(" to ")} · ${states.join(", ")}` : "no slices";
}

/** @param {Job} job @param {number} now */
function figures(job, now) {
  const [done, planned, began] = job.sweep ?? [0, 0, now];
  const rate = done / Math.max(1, now - began);
  const all = {
    "last success": job.last_success === null ? "never" : `${brief(now - job.last_success)} ago`,
    written: count(job.rows_written),
    deleted: job.rows_deleted && count(job.rows_deleted),
    backlog: job.backlog_rows && count(job.backlog_rows),
    "behind by up to": job.lag_seconds && brief(job.lag_seconds),
    "rows a second": rate && count(rate),
    "time left": rate && brief((planned - done) / rate),
    [job.kind === "sync" ? "quarantined" : "unresolved"]: job.rows_unresolved && count(job.rows_unresolved),
  };
  const shown = Object.entries(all).filter(([, value]) => value);
  const peak = Math.max(1, ...job.pulse);
  const line = job.pulse.map((rows, at) => `${at} ${(27 - (rows / peak) * 25).toFixed(1)}`).join("L");
  const title = svg("title", {}, "Rows worked in each second of the last two minutes");
  const pulse = svg("svg", { class: "pulse", width: job.pulse.length, height: 28 }, title, svg("path", { d: `M${line}` }));
  return html("dl", "", ...shown.map(([name, value]) => html("div", "", html("dt", "", name), html("dd", "", String(value)))), pulse);
}

/** @param {Record<string, number>} counts */
function tiers(counts) {
  const most = Math.max(1, ...Object.values(counts));
  const row = (/** @type {[string, number]} */ [name, rows]) => {
    const bar = html("i", "");
    bar.style.width = `${(100 * rows) / most}%`;
    return [html("span", "", name), bar, html("span", "", count(rows))];
  };
  return Object.keys(counts).length > 0 && html("div", "tiers", ...Object.entries(counts).flatMap(row));
}

/** @param {[string, Rows]} named */
function table([name, { columns, rows }]) {
  const line = (/** @type {string} */ tag, /** @type {(string | null)[]} */ cells) =>
    html("tr", "", ...cells.map((cell) => html(tag, "", cell ?? "NULL")));
  const caption = name.replaceAll("_", " ") + (rows.length > ROWS_SHOWN ? `, the first ${ROWS_SHOWN}` : "");
  const shown = rows.slice(0, ROWS_SHOWN).map((row) => line("td", row));
  return rows.length > 0 && html("table", "", html("caption", "", caption), line("th", columns), ...shown);
}

/** @param {Conflict} conflict */
function renderConflict({ cause, accept, restate }) {
  const advice = `To keep the stored values:\n  ${accept}\nTo recompute from the rows that are left:\n  ${restate}`;
  return html("div", "why conflict", html("p", "", cause), html("pre", "", advice));
}

/** @param {string} name @param {Job} job @param {number} now */
function card(name, job, now) {
  const [tone, words] = standing(job);
  const why = job.waiting ?? job.trouble;
  const about = html("span", "faint", [job.kind, job.table].filter(Boolean).join(" · "));
  return fill(html("article", job.slices.length > 400 ? "wide" : ""), { id: name }, [
    html("div", "heading", html("h2", "", name), about, html("span", `state ${tone}`, words)),
    heatMap(job.slices),
    html("p", "faint", job.outcome || job.slices.length ? census(job.slices) : "waits for its first turn"),
    why && html("p", `why ${tone}`, why),
    ...job.conflicts.slice(0, ROWS_SHOWN).map(renderConflict),
    tiers(job.tiers),
    ...Object.entries(job.tables).map(table),
    figures(job, now),
  ]);
}

/** @param {string} words @param {boolean} isBad */
function summarize(words, isBad) {
  part("summary").textContent = words;
  part("summary").className = isBad ? "failed" : "";
  document.title = isBad ? `swath: ${words}` : "swath";
}

/** @param {Picture} picture */
function draw({ now, jobs, errors }) {
  const words = jobs.map(([, job]) => standing(job)[1]);
  const groups = [...new Set(words)].map((word) => `${words.filter((other) => other === word).length} ${word}`);
  summarize(groups.join(", "), jobs.some(([, job]) => job.trouble));
  update(part("graph"), jobs.some(([, job]) => job.after.length) ? [graph(jobs)] : []);
  update(part("jobs"), jobs.map(([name, job]) => card(name, job, now)));
  const error = (/** @type {PastError} */ { job, at, message, times }) => {
    const when = `${job}, ${brief(now - at)} ago${times > 1 ? `, ${times} times` : ""}`;
    return html("div", "why failed", html("p", "faint", when), html("pre", "", message));
  };
  update(part("errors"), errors.map(error));
}

async function refresh() {
  try {
    draw(await (await fetch("status.json", { signal: AbortSignal.timeout(5000) })).json());
  } catch {
    summarize("the runner does not answer, so this is out of date", true);
  }
  setTimeout(refresh, 1000);
}

update(part("legend"), STATES.map((state) => html("li", state, state)));
refresh();
