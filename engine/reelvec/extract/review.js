// The review page. All lines are data, and only one page of them is ever in the document.
const PAGE_LINES = 50;
const MAX_PROBLEMS_SHOWN = 200;
const ALL = "all";

const byId = (id) => document.getElementById(id);
const counted = (count) => count.toLocaleString("en");
const job = JSON.parse(byId("job").textContent);
const products = JSON.parse(byId("products").textContent);

// The lines

// The list is what `_line_data` in review_page.py writes.
function readLine(product, [property, value, state, why, variants, printed, image, crop, size, box]) {
  const key = markKey(product.id, property, value);
  return { product, key, property, value, state, why, variants, printed, image, crop, size, box };
}

const linesByState = new Map(Object.keys(job.states).map((state) => [state, []]));
for (const product of products) {
  for (const data of product.lines) {
    const line = readLine(product, data);
    linesByState.get(line.state).push(line);
  }
}
const allLines = [...linesByState.values()].flat();
const lineKeys = new Set(allLines.map((line) => line.key));

// Marks. One is `{verdict: "right"}`, `{verdict: "wrong"}` or `{correction: text}`.

const STORAGE_PREFIX = `reelvec ${job.key} `;
const marks = new Map(); // by their lines' keys
let mayLoseMarks = false;

function markKey(id, property, value) {
  return JSON.stringify([id, property, value]);
}

function noteMark(key, mark) {
  if (mark) marks.set(key, mark);
  else marks.delete(key);
}

function setMark(key, mark) {
  noteMark(key, mark);
  try {
    if (mark) localStorage.setItem(STORAGE_PREFIX + key, JSON.stringify(mark));
    else localStorage.removeItem(STORAGE_PREFIX + key);
  } catch {
    mayLoseMarks = true;
    notify("This browser cannot keep the marks. Save them before you leave.");
  }
}

function noteStoredMark(storageKey, text) {
  const key = storageKey?.startsWith(STORAGE_PREFIX) && storageKey.slice(STORAGE_PREFIX.length);
  if (lineKeys.has(key)) noteMark(key, JSON.parse(text));
}

function restoreMarks() {
  try {
    for (const [key, text] of Object.entries(localStorage)) noteStoredMark(key, text);
  } catch {
    notify("This browser cannot keep the marks. Save them before you leave.");
  }
}

// Unmarked values are saved too, so that the gold leaves them unjudged.
function saveMarks() {
  const records = [];
  for (const { product, key, property, value, state } of allLines) {
    const record = { item_id: product.id, property, value, state, ...marks.get(key) };
    if (value || marks.has(key)) records.push(`${JSON.stringify(record)}\n`);
  }
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob(records, { type: "application/octet-stream" }));
  link.download = job.marksFile;
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
  mayLoseMarks = false;
  notify(`Give the download, ${job.marksFile}, to “reelvec review”.`);
}

async function loadMarks(file) {
  let loaded;
  try {
    const texts = (await file.text()).split("\n").filter((text) => text.trim());
    loaded = texts.map((text) => readSavedMark(JSON.parse(text))).filter(([, mark]) => mark);
  } catch {
    notify(`${file.name} is not a file of marks that this page saved.`);
    return;
  }
  const fitting = loaded.filter(([key]) => lineKeys.has(key));
  notify(`Loaded ${counted(fitting.length)} of the ${counted(loaded.length)} marks in ${file.name}.`);
  for (const [key, mark] of fitting) setMark(key, mark);
  applyFilters();
}

function readSavedMark({ item_id: id, property, value, verdict, correction }) {
  if (![id, property, value].every((text) => typeof text === "string")) throw new TypeError();
  const key = markKey(id, property, value);
  if (correction) return [key, { correction: String(correction) }];
  return [key, ["right", "wrong"].includes(verdict) ? { verdict } : null];
}

function notify(text) {
  byId("notice").textContent = text;
}

// The list

let chosenState = ALL;
let listed = []; // the lines that pass the filters. A line stays here when it is marked
let current = 0; // an index into them
let pageStart = 0;

const itemAt = (index) => byId("lines").children[index - pageStart];

function applyFilters() {
  const words = byId("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  const unmarkedOnly = byId("unmarked").checked;
  const matching = allLines.filter(
    (line) => !(unmarkedOnly && marks.has(line.key)) && hasWords(line, words),
  );
  listed = matching.filter((line) => chosenState === ALL || line.state === chosenState);
  showCounts(matching);
  current = Math.max(0, listed.findIndex((line) => !marks.has(line.key)));
  showPage();
}

function hasWords({ product, property, value, variants }, words) {
  if (!words.length) return true;
  const text = [product.id, product.title, property, value, variants].join(" ").toLowerCase();
  return words.every((word) => text.includes(word));
}

function addStateButtons() {
  const states = [...linesByState.keys()].filter((state) => linesByState.get(state).length);
  for (const state of [ALL, ...states]) {
    const button = byId("states").appendChild(document.createElement("button"));
    button.dataset.state = state;
    button.title = job.states[state] ?? "";
    button.onclick = () => {
      chosenState = state;
      applyFilters();
    };
  }
}

function showCounts(lines) {
  const counts = { [ALL]: lines.length };
  for (const { state } of lines) counts[state] = (counts[state] ?? 0) + 1;
  for (const button of byId("states").children) {
    const { state } = button.dataset;
    button.textContent = `${state} ${counted(counts[state] ?? 0)}`;
    button.setAttribute("aria-pressed", state === chosenState);
  }
}

function showProblems() {
  const troubled = products.filter((product) => product.outcome !== "done");
  const share = `${counted(troubled.length)} of ${counted(products.length)}`;
  byId("problems").hidden = !troubled.length;
  byId("problems").firstChild.textContent = `Products that were not read whole: ${share}`;
  const texts = troubled
    .slice(0, MAX_PROBLEMS_SHOWN)
    .map(({ id, outcome, problems }) => `${id} (${outcome}): ${problems.join("; ")}`);
  if (troubled.length > texts.length) texts.push("The review workbook lists the others.");
  for (const text of texts) {
    byId("problems").lastChild.appendChild(document.createElement("li")).textContent = text;
  }
}

function showPage() {
  pageStart = current - (current % PAGE_LINES);
  const lines = listed.slice(pageStart, pageStart + PAGE_LINES);
  const end = pageStart + lines.length;
  byId("lines").replaceChildren(...lines.map((line, offset) => makeItem(line, pageStart + offset)));
  itemAt(current)?.setAttribute("aria-current", true);
  const range = `${counted(pageStart + 1)}–${counted(end)} of ${counted(listed.length)}`;
  byId("range").textContent = lines.length ? range : "No line matches";
  byId("previous").disabled = pageStart === 0;
  byId("next").disabled = end === listed.length;
  showMarks();
}

function makeItem(line, index) {
  const item = byId("line").content.firstElementChild.cloneNode(true);
  const part = (selector) => item.querySelector(selector);
  item.dataset.state = line.state;
  part(".product").textContent = [line.product.id, line.product.title].filter(Boolean).join(" · ");
  part(".property").textContent = line.property;
  part(".value").textContent = line.value || "—";
  part(".variants").textContent = line.variants && `for ${line.variants}`;
  part(".state").textContent = line.state;
  part(".why").textContent = line.why || job.states[line.state];
  part(".printed").textContent = line.printed ? `Read as “${line.printed}”` : "";
  showEvidence(part(".evidence"), line);
  if (!line.value) {
    part(".right").textContent = "None is shown";
    part(".wrong").hidden = true;
    part(".correct").textContent = "Add a value";
  }

  item.addEventListener("click", () => select(index), { capture: true });
  item.addEventListener("focusin", () => select(index));
  part(".evidence").onclick = openViewer;
  part(".right").onclick = () => toggleVerdict("right");
  part(".wrong").onclick = () => toggleVerdict("wrong");
  part(".correct").onclick = startCorrection;
  part("form").onsubmit = (event) => {
    event.preventDefault();
    finishCorrection();
  };
  return item;
}

function showEvidence(button, line) {
  const [picture, caption] = button.children;
  const { images } = line.product;
  button.disabled = !images.length;
  picture.hidden = !line.crop;
  if (!line.crop) {
    caption.textContent = images.length ? "Open the product's images" : "No image can be shown";
    return;
  }
  const [name, , cropFolder] = images[line.image];
  caption.textContent = line.box ? name : `${name}: its place is not known`;
  picture.classList.toggle("whole", !line.box);
  picture.src = `${cropFolder}/${line.crop}`;
  picture.onerror = () => {
    picture.hidden = true;
    caption.textContent = `${name}: the crop is missing, and a new run makes it again`;
  };
}

function showMarks() {
  [...byId("lines").children].forEach((item, offset) => {
    const { verdict, correction } = marks.get(listed[pageStart + offset].key) ?? {};
    item.querySelector(".right").setAttribute("aria-pressed", verdict === "right");
    item.querySelector(".wrong").setAttribute("aria-pressed", verdict === "wrong");
    item.querySelector(".correct").setAttribute("aria-pressed", Boolean(correction));
    item.querySelector(".correction").textContent = correction ? `→ ${correction}` : "";
  });
  byId("progress").textContent = `${counted(marks.size)} of ${counted(allLines.length)} marked`;
}

function select(index) {
  itemAt(current)?.removeAttribute("aria-current");
  current = index;
  if (!itemAt(current)) showPage();
  itemAt(current).setAttribute("aria-current", true);
}

function moveTo(index) {
  if (!listed.length) return;
  select(Math.max(0, Math.min(index, listed.length - 1)));
  itemAt(current).focus({ preventScroll: true });
  itemAt(current).scrollIntoView({ block: "nearest" });
}

// Marking the current line

function mark(newMark) {
  setMark(listed[current].key, newMark);
  itemAt(current).querySelector("form").hidden = true;
  showMarks();
}

// A button leaves the list where it is, so that the next tap lands where it was aimed.
function toggleVerdict(verdict) {
  mark(marks.get(listed[current].key)?.verdict === verdict ? null : { verdict });
}

function judgeAndMoveOn(verdict) {
  if (verdict === "wrong" && !listed[current].value) return startCorrection();
  mark({ verdict });
  moveTo(current + 1);
}

function startCorrection() {
  const line = listed[current];
  const form = itemAt(current).querySelector("form");
  const input = form.firstChild;
  form.hidden = false;
  input.value = marks.get(line.key)?.correction ?? line.value;
  input.focus();
  input.select();
}

function finishCorrection() {
  const correction = itemAt(current).querySelector("input").value.trim();
  if (!correction) mark(null);
  else mark(correction === listed[current].value ? { verdict: "right" } : { correction });
  moveTo(current + 1);
}

function cancelCorrection() {
  itemAt(current).querySelector("form").hidden = true;
  moveTo(current);
}

// The viewer, which shows the current line's product one whole image at a time

let viewedImage = 0;

function openViewer() {
  const line = listed[current];
  if (!line.product.images.length) return;
  byId("viewer").showModal();
  byId("close-viewer").focus();
  viewImage(line.image ?? 0);
}

function viewImage(index) {
  const line = listed[current];
  const { images } = line.product;
  viewedImage = (index + images.length) % images.length;
  const [name, url] = images[viewedImage];
  const [title, caption] = byId("viewer-title").children;
  title.textContent = `${line.property}: ${line.value || "—"}`;
  caption.textContent = `${name} (${viewedImage + 1} of ${images.length})`;
  byId("previous-image").hidden = byId("next-image").hidden = images.length < 2;
  byId("box").hidden = true;
  byId("frame").classList.remove("zoomed");

  // A new element, or the last image would show until this one has loaded.
  const picture = Object.assign(new Image(), { src: url, alt: `${name} cannot be shown` });
  byId("frame").firstChild.replaceWith(picture);
  picture.onload = () => {
    if (picture.isConnected && line.box && viewedImage === line.image) showBox(line);
  };
}

function showBox({ box: [left, top, right, bottom], size: [width, height] }) {
  const percent = (part, whole) => `${(100 * part) / whole}%`;
  Object.assign(byId("box").style, {
    left: percent(left, width),
    top: percent(top, height),
    width: percent(right - left, width),
    height: percent(bottom - top, height),
  });
  byId("box").hidden = false;
  byId("box").scrollIntoView({ block: "center", inline: "center" });
}

// Switch between the screen's width and the image's own, around the point that was clicked.
function toggleZoom({ clientX, clientY }) {
  const frame = byId("frame");
  const before = frame.getBoundingClientRect();
  frame.classList.toggle("zoomed");
  const after = frame.getBoundingClientRect();
  const scale = after.width / before.width;
  frame.parentElement.scrollBy(
    after.left + (clientX - before.left) * scale - clientX,
    after.top + (clientY - before.top) * scale - clientY,
  );
}

// Keys

const MARKING_KEYS = {
  r: () => judgeAndMoveOn("right"),
  w: () => judgeAndMoveOn("wrong"),
  c: startCorrection,
  u: () => mark(null),
};
const MOVING_KEYS = {
  j: () => moveTo(current + 1),
  k: () => moveTo(current - 1),
  arrowdown: () => moveTo(current + 1),
  arrowup: () => moveTo(current - 1),
};
const LIST_KEYS = { ...MARKING_KEYS, ...MOVING_KEYS, o: openViewer, s: saveMarks };
const VIEWER_KEYS = {
  arrowleft: () => viewImage(viewedImage - 1),
  arrowright: () => viewImage(viewedImage + 1),
  o: () => byId("viewer").close(),
};

function onKey(event) {
  if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing) return;
  const key = event.key.toLowerCase();
  if (event.target.matches("input:not([type=checkbox])")) {
    if (event.target.form && key === "escape") cancelCorrection();
    if (event.target.id === "search" && key === "enter") moveTo(current);
    return;
  }
  if (Object.hasOwn(MARKING_KEYS, key)) byId("viewer").close();
  const keys = byId("viewer").open ? VIEWER_KEYS : LIST_KEYS;
  if (!Object.hasOwn(keys, key) || !listed.length) return;
  event.preventDefault();
  // A key that is held down must not mark values that nobody has seen.
  if (!event.repeat || Object.hasOwn(MOVING_KEYS, key)) keys[key]();
}

// The start

addEventListener("keydown", onKey);
addEventListener("storage", (event) => {
  noteStoredMark(event.key, event.newValue); // from another tab
  showMarks();
});
addEventListener("beforeunload", (event) => {
  if (mayLoseMarks) event.preventDefault();
});
byId("search").oninput = byId("unmarked").onchange = applyFilters;
byId("previous").onclick = () => moveTo(pageStart - PAGE_LINES);
byId("next").onclick = () => moveTo(pageStart + PAGE_LINES);
byId("save").onclick = saveMarks;
byId("load").onclick = () => byId("marks-file").click();
byId("marks-file").onchange = async ({ target }) => {
  if (target.files.length) await loadMarks(target.files[0]);
  target.value = "";
};
byId("previous-image").onclick = VIEWER_KEYS.arrowleft;
byId("next-image").onclick = VIEWER_KEYS.arrowright;
byId("close-viewer").onclick = VIEWER_KEYS.o;
byId("frame").onclick = toggleZoom;

history.scrollRestoration = "manual";
restoreMarks();
showProblems();
addStateButtons();
applyFilters();
if (current) moveTo(current);
