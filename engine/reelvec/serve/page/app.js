// Names and queries reach the page only through textContent and value, and so stay text.
import { STILL_SUFFIXES } from "/page/suffixes.js";

const PAGE = 24;
const LAST = 1000;
const isStill = (path) => STILL_SUFFIXES.some((suffix) => path.toLowerCase().endsWith(suffix));
const part = (id) => document.getElementById(id);
const HINT = part("status").textContent;

let current = null; // the search whose hits are shown

async function search(query, offset = 0) {
  current = query;
  part("status").textContent = "Searching…";
  part("more").hidden = true;
  const fields = { ...query.fields, where: filters(), k: PAGE, offset };
  try {
    const response = await (query.file
      ? fetch("/search", { method: "POST", body: asForm({ ...fields, file: query.file }) })
      : fetch(`/search?${asQuery(fields)}`));
    const body = await response.json();
    if (current !== query) return; // a later search has begun
    if (response.status === 401) part("login").showModal();
    if (!response.ok) throw new Error(body.error.message);
    if (!offset) part("hits").replaceChildren();
    part("hits").append(...body.map(card));
    part("more").hidden = body.length < PAGE || offset + 2 * PAGE > LAST;
    const count = part("hits").children.length;
    part("status").textContent = count ? `The best ${count} for ${query.title}` : "Nothing was found.";
  } catch (error) {
    if (current !== query) return;
    if (!offset) part("hits").replaceChildren();
    part("more").hidden = !offset;
    part("status").textContent = `The search failed: ${error.message}`;
  }
}

// A field whose value is a list comes once for each of its values.
function pairs(fields) {
  return Object.entries(fields).flatMap(([name, given]) => [given].flat().map((value) => [name, value]));
}

function asQuery(fields) {
  return new URLSearchParams(pairs(fields));
}

function asForm(fields) {
  const form = new FormData();
  for (const [name, value] of pairs(fields)) form.append(name, value);
  return form;
}

function filters() {
  return new URLSearchParams(location.search).getAll("where");
}

// Those in force, and one that has just been typed.
function takeFilters() {
  const typed = part("where").value.trim();
  part("where").value = "";
  return [...new Set(typed ? [...filters(), typed] : filters())];
}

function filterButton(filter) {
  const button = document.createElement("button");
  button.className = "quiet";
  button.textContent = `${filter} ×`;
  button.setAttribute("aria-label", `Remove the filter ${filter}`);
  button.onclick = () => go(current, filters().filter((other) => other !== filter));
  return button;
}

function card(hit) {
  const item = part("hit").content.cloneNode(true);
  const find = (selector) => item.querySelector(selector);
  const name = hit.path.split("/").pop() || hit.path;
  find(".file").textContent = name;
  find(".file").title = hit.path;
  find(".score").textContent = hit.score.toFixed(3);
  find(".time").textContent = isStill(hit.path) ? "" : clock(hit.seconds);
  find("img").src = `/files/${hit.id}/thumbnail?seconds=${hit.seconds}`;
  find("img").onerror = (event) => event.target.replaceWith("no picture");
  find(".picture").setAttribute("aria-label", `Play ${name}`);
  find(".picture").onclick = () => play(hit);
  find(".similar").onclick = () => go(byMoment(hit.id, hit.seconds, name));
  return item;
}

function clock(seconds) {
  const whole = Math.floor(seconds);
  return `${Math.floor(whole / 60)}:${String(whole % 60).padStart(2, "0")}`;
}

function play(hit) {
  const shown = document.createElement(isStill(hit.path) ? "img" : "video");
  const fail = () => (part("playing").textContent = `${hit.path} cannot be shown from this server`);
  part("playing").textContent = hit.path;
  if (shown.localName === "img") {
    const src = `/files/${hit.id}/thumbnail?seconds=${hit.seconds}&side=2048`;
    Object.assign(shown, { src, alt: hit.path, onerror: fail });
  } else {
    const preview = () => {
      Object.assign(shown, { onerror: fail, onloadedmetadata: null });
      shown.src = `/files/${hit.id}/preview?seconds=${hit.seconds}`;
      part("playing").textContent = `${hit.path} (a silent preview from ${clock(hit.seconds)})`;
    };
    Object.assign(shown, { controls: true, autoplay: true, playsInline: true, onerror: preview });
    // A browser that knows only the sound's codec plays that, with no error.
    shown.onloadedmetadata = () => shown.videoWidth || preview();
    shown.src = `/files/${hit.id}#t=${hit.seconds}`;
  }
  part("stage").replaceChildren(shown);
  part("player").showModal();
}

// A player that is only taken off the page goes on loading, and the server would go on rendering.
function stopPlaying() {
  for (const shown of part("stage").children) {
    Object.assign(shown, { onerror: null, onloadedmetadata: null });
    shown.removeAttribute("src");
    shown.load?.();
  }
  part("stage").replaceChildren();
}

function byWords(words) {
  return { fields: { q: words }, address: { q: words }, title: `“${words}”` };
}

function byMoment(like, seconds, name) {
  return { fields: { like, seconds }, address: { like, seconds, name }, title: name };
}

function searchByFile(file) {
  if (file) go({ file, title: file.name });
}

// The address holds the search and its filters, so that Back and bookmarks work.
function go(query, where = takeFilters()) {
  const address = asQuery({ ...query?.address, where }).toString();
  history.pushState(null, "", address ? `/?${address}` : "/");
  scrollTo(0, 0);
  show(query);
}

function fromAddress() {
  const given = new URLSearchParams(location.search);
  if (given.get("q")) {
    show(byWords(given.get("q")));
  } else if (given.has("like")) {
    show(byMoment(given.get("like"), given.get("seconds") ?? 0, given.get("name") ?? "that moment"));
  } else {
    show(null);
  }
}

function show(query) {
  part("words").value = query?.fields?.q ?? "";
  part("filters").replaceChildren(...filters().map(filterButton));
  if (query) {
    search({ ...query }); // a copy, so that an answer under other filters is known to be stale
  } else {
    current = null;
    part("status").textContent = HINT;
    part("hits").replaceChildren();
    part("more").hidden = true;
  }
}

part("search").onsubmit = (event) => {
  event.preventDefault();
  const words = part("words").value.trim();
  if (words) go(byWords(words));
  else if (part("where").value.trim()) go(current);
};
part("key-form").onsubmit = async (event) => {
  event.preventDefault();
  const headers = { Authorization: `Bearer ${part("key").value}` };
  const response = await fetch("/session", { method: "POST", headers }).catch(() => null);
  part("refused").hidden = Boolean(response?.ok);
  if (!response?.ok) return;
  part("key").value = "";
  part("login").close();
  search(current);
};
part("more").onclick = () => search(current, part("hits").children.length);
part("choose").onclick = () => part("example").click();
part("example").onchange = (event) => {
  searchByFile(event.target.files[0]);
  event.target.value = "";
};
part("player").onclose = stopPlaying;
part("player").addEventListener("click", (event) => {
  if (event.target === part("player")) part("player").close(); // on the backdrop
});
addEventListener("dragover", (event) => event.preventDefault());
addEventListener("drop", (event) => {
  event.preventDefault();
  searchByFile(event.dataTransfer.files[0]);
});
addEventListener("paste", (event) => searchByFile(event.clipboardData.files[0]));
addEventListener("popstate", fromAddress);
fromAddress();
