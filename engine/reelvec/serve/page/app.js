// The search page. The address holds the search and its filters, so that Back and bookmarks work.
//
// A "query" is what to search for: { title, fields, address } for words or a stored moment, or
// { title, file } for an upload. `fields` go to the API, and `address` goes into the address.
//
// Names and queries reach the page only through textContent and value, and so stay text.
import { STILL_SUFFIXES } from "/page/suffixes.js";

const PAGE_SIZE = 24;
const MAX_HITS = 1000; // the server's limit on `offset` plus `k`
const byId = (id) => document.getElementById(id);
const START_HINT = byId("status").textContent;

let currentQuery = null; // the query whose hits are shown

// Queries, and the address

function textQuery(words) {
  return { title: `“${words}”`, fields: { q: words }, address: { q: words } };
}

function momentQuery(like, seconds, name) {
  return { title: name, fields: { like, seconds }, address: { like, seconds, name } };
}

function queryInAddress() {
  const address = new URLSearchParams(location.search);
  if (address.get("q")) {
    return textQuery(address.get("q"));
  }
  if (address.has("like")) {
    const seconds = address.get("seconds") ?? 0;
    const name = address.get("name") ?? "that moment";
    return momentQuery(address.get("like"), seconds, name);
  }
  return null;
}

function filtersInAddress() {
  return new URLSearchParams(location.search).getAll("where");
}

// Return the filters in force and the one in the filter box, and empty that box.
function takeFilters() {
  const filters = new Set(filtersInAddress());
  const typed = byId("where").value.trim();
  if (typed) filters.add(typed);
  byId("where").value = "";
  return [...filters];
}

// Put a query and its filters into the address, as a new entry in the history, and show it.
function navigateTo(query, filters = takeFilters()) {
  const address = appendFields(new URLSearchParams(), { ...query?.address, where: filters });
  const text = address.toString();
  history.pushState(null, "", text ? `/?${text}` : "/");
  scrollTo(0, 0);
  showQuery(query);
}

// Show a query's hits, or the empty page for null.
function showQuery(query) {
  byId("words").value = query?.fields?.q ?? "";
  byId("filters").replaceChildren(...filtersInAddress().map(makeFilterButton));
  if (query) {
    loadHits({ ...query }); // a copy, so that an answer under other filters is known to be stale
    return;
  }
  currentQuery = null;
  byId("status").textContent = START_HINT;
  byId("hits").replaceChildren();
  byId("more").hidden = true;
}

// Searching

// Fetch one page of hits and show it. The first page replaces the hits that were there.
async function loadHits(query, offset = 0) {
  const isFirstPage = offset === 0;
  currentQuery = query;
  byId("status").textContent = "Searching…";
  byId("more").hidden = true;
  try {
    const response = await requestHits(query, offset);
    const body = await response.json();
    if (currentQuery !== query) return; // a later search has begun
    if (response.status === 401) byId("login").showModal();
    if (!response.ok) throw new Error(body.error.message);
    if (isFirstPage) byId("hits").replaceChildren();
    byId("hits").append(...body.map(makeHitCard));
    const isLastPage = body.length < PAGE_SIZE || offset + 2 * PAGE_SIZE > MAX_HITS;
    byId("more").hidden = isLastPage;
    const count = byId("hits").children.length;
    byId("status").textContent = count ? `The best ${count} for ${query.title}` : "Nothing was found.";
  } catch (error) {
    if (currentQuery !== query) return;
    if (isFirstPage) byId("hits").replaceChildren();
    byId("more").hidden = isFirstPage; // a later page can be tried again
    byId("status").textContent = `The search failed: ${error.message}`;
  }
}

function requestHits(query, offset) {
  const fields = { ...query.fields, where: filtersInAddress(), k: PAGE_SIZE, offset };
  if (query.file) {
    const form = appendFields(new FormData(), { ...fields, file: query.file });
    return fetch("/search", { method: "POST", body: form });
  }
  return fetch(`/search?${appendFields(new URLSearchParams(), fields)}`);
}

// Add fields to a FormData or URLSearchParams, and return it. A list comes once for each value.
function appendFields(target, fields) {
  for (const [name, given] of Object.entries(fields)) {
    const values = Array.isArray(given) ? given : [given];
    for (const value of values) target.append(name, value);
  }
  return target;
}

// Hits and filters on the page

function makeFilterButton(filter) {
  const button = document.createElement("button");
  button.className = "quiet";
  button.textContent = `${filter} ×`;
  button.setAttribute("aria-label", `Remove the filter ${filter}`);
  button.onclick = () => {
    const others = filtersInAddress().filter((other) => other !== filter);
    navigateTo(currentQuery, others);
  };
  return button;
}

function makeHitCard(hit) {
  const card = byId("hit").content.cloneNode(true);
  const find = (selector) => card.querySelector(selector);
  const name = hit.path.split("/").pop() || hit.path;
  find(".file").textContent = name;
  find(".file").title = hit.path;
  find(".score").textContent = hit.score.toFixed(3);
  find(".time").textContent = isStill(hit.path) ? "" : minutesAndSeconds(hit.seconds);
  find("img").src = thumbnailUrl(hit);
  find("img").onerror = (event) => event.target.replaceWith("no picture");
  find(".picture").setAttribute("aria-label", `Play ${name}`);
  find(".picture").onclick = () => openPlayer(hit);
  find(".similar").onclick = () => navigateTo(momentQuery(hit.id, hit.seconds, name));
  return card;
}

function isStill(path) {
  return STILL_SUFFIXES.some((suffix) => path.toLowerCase().endsWith(suffix));
}

function thumbnailUrl(hit) {
  return `/files/${hit.id}/thumbnail?seconds=${hit.seconds}`;
}

function minutesAndSeconds(seconds) {
  const whole = Math.floor(seconds);
  return `${Math.floor(whole / 60)}:${String(whole % 60).padStart(2, "0")}`;
}

// The player

function openPlayer(hit) {
  byId("playing").textContent = hit.path;
  byId("stage").replaceChildren(isStill(hit.path) ? makeLargePicture(hit) : makeVideo(hit));
  byId("player").showModal();
}

function makeLargePicture(hit) {
  const image = document.createElement("img");
  image.alt = hit.path;
  image.onerror = () => sayCannotShow(hit);
  image.src = `${thumbnailUrl(hit)}&side=2048`;
  return image;
}

// Make a video that plays the file from the hit's moment, or a preview if the browser cannot.
function makeVideo(hit) {
  const video = document.createElement("video");
  video.controls = true;
  video.autoplay = true;
  video.playsInline = true;
  video.onerror = () => switchToPreview(video, hit);
  // A browser that knows only the sound's codec plays that, with no error.
  video.onloadedmetadata = () => {
    if (!video.videoWidth) switchToPreview(video, hit);
  };
  video.src = `/files/${hit.id}#t=${hit.seconds}`;
  return video;
}

function switchToPreview(video, hit) {
  video.onerror = () => sayCannotShow(hit);
  video.onloadedmetadata = null;
  video.src = `/files/${hit.id}/preview?seconds=${hit.seconds}`;
  const start = minutesAndSeconds(hit.seconds);
  byId("playing").textContent = `${hit.path} (a silent preview from ${start})`;
}

function sayCannotShow(hit) {
  byId("playing").textContent = `${hit.path} cannot be shown from this server`;
}

// A video that is only taken off the page goes on loading, and the server would go on rendering.
function stopPlaying() {
  for (const media of byId("stage").children) {
    media.onerror = null;
    media.onloadedmetadata = null;
    media.removeAttribute("src");
    if (media instanceof HTMLVideoElement) media.load();
  }
  byId("stage").replaceChildren();
}

// The controls

function submitSearch(event) {
  event.preventDefault();
  const words = byId("words").value.trim();
  const hasNewFilter = byId("where").value.trim() !== "";
  if (words) {
    navigateTo(textQuery(words));
  } else if (hasNewFilter) {
    navigateTo(currentQuery);
  }
}

function searchByFile(file) {
  if (file) navigateTo({ title: file.name, file });
}

// Trade the key for a session cookie, and repeat the search that was refused.
async function signIn(event) {
  event.preventDefault();
  const headers = { Authorization: `Bearer ${byId("key").value}` };
  const response = await fetch("/session", { method: "POST", headers }).catch(() => null);
  const isAccepted = Boolean(response?.ok);
  byId("refused").hidden = isAccepted;
  if (!isAccepted) return;
  byId("key").value = "";
  byId("login").close();
  loadHits(currentQuery);
}

byId("search").onsubmit = submitSearch;
byId("key-form").onsubmit = signIn;
byId("more").onclick = () => loadHits(currentQuery, byId("hits").children.length);
byId("choose").onclick = () => byId("example").click();
byId("example").onchange = (event) => {
  searchByFile(event.target.files[0]);
  event.target.value = ""; // so that the same file can be chosen again
};
byId("player").onclose = stopPlaying;
byId("player").addEventListener("click", (event) => {
  const isOnBackdrop = event.target === byId("player");
  if (isOnBackdrop) byId("player").close();
});
addEventListener("dragover", (event) => event.preventDefault());
addEventListener("drop", (event) => {
  event.preventDefault();
  searchByFile(event.dataTransfer.files[0]);
});
addEventListener("paste", (event) => searchByFile(event.clipboardData.files[0]));
addEventListener("popstate", () => showQuery(queryInAddress()));
showQuery(queryInAddress());
