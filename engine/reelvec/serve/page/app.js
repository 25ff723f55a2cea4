// The search page. A control changes the browser's history, and `showEntry` then shows what the
// current entry holds. So Back, a reload and a link all take the same path as a click.
//
// Names and queries reach the page only through textContent, value and attributes, and stay text.
import * as address from "/page/address.js";
import { Problem, fetchHits, fetchVector, signIn } from "/page/api.js";
import { Card } from "/page/cards.js";
import * as player from "/page/player.js";

const PAGE_SIZE = 24;
const MAX_PAGES = Math.floor(1000 / PAGE_SIZE); // by the server's limit on `offset` plus `k`
const SCROLL_PAUSE_MS = 150; // browsers limit how often the history may be changed
const byId = (id) => document.getElementById(id);
const START_HINT = byId("status").textContent;
const CARD_ACTIONS = { play: openPlayer, findSimilar, report };

let results = emptyResults(null); // those on the page
let work = new AbortController(); // of the search or the upload in progress
let isSettled = false; // whether the page is scrolled to its entry's place
let isClosingPlayer = false;
let placeTimer = null;
let tryAgain = showEntry; // repeats what has failed

// `search` tells one search from another, and `cards` has the cards by their hits' ids.
function emptyResults(search) {
  return { search, cards: new Map(), pages: 0, hasMore: true };
}

// Showing an entry of the history

async function showEntry() {
  const signal = startWork(showEntry);
  const search = JSON.stringify([address.query(), address.filters(), address.field("image")]);
  isSettled = false;
  isClosingPlayer = false;
  if (!address.field("play")) hidePlayer();
  if (search !== results.search) startResults(search);
  if (!address.query()) return;
  try {
    await loadPages(Number(address.field("pages")) || 1, signal);
  } catch (problem) {
    sayFailed(problem, signal);
    return;
  }
  restorePlace();
  if (address.field("play")) showPlayer();
}

// Drop the work in progress and any notice of a failure, and return the signal for the next work.
// `repeat` is how to try that work again.
function startWork(repeat) {
  work.abort();
  work = new AbortController();
  tryAgain = repeat;
  byId("notice").hidden = true;
  for (const card of results.cards.values()) card.reloadFailedPictures();
  return work.signal;
}

function startResults(search) {
  results = emptyResults(search);
  hidePlayer();
  const image = address.field("image");
  const lacksImage = `The search by ${image} cannot be shared by a link. Drop the image here.`;
  document.title = address.query() ? `${queryTitle()} – reelvec` : "reelvec";
  byId("words").value = address.field("q") ?? "";
  byId("filters").replaceChildren(...address.filters().map(makeFilterButton));
  byId("status").textContent = image ? lacksImage : START_HINT;
  byId("unshared").hidden = !address.query()?.vector;
  byId("hits").replaceChildren();
  byId("more").hidden = true;
}

function queryTitle() {
  if (address.field("q")) return `“${address.field("q")}”`;
  return address.field("name") ?? address.field("image") ?? "that moment";
}

function makeFilterButton(filter) {
  const button = document.createElement("button");
  button.className = "quiet";
  button.textContent = `${filter} ×`;
  button.setAttribute("aria-label", `Remove the filter ${filter}`);
  button.onclick = () => {
    refilter(address.filters().filter((other) => other !== filter));
    byId("status").focus();
  };
  return button;
}

// Searching

// Fetch pages of hits until this many are shown, or there are no more.
async function loadPages(count, signal) {
  while (results.hasMore && results.pages < count) {
    byId("status").textContent = "Searching…";
    const page = { offset: results.pages * PAGE_SIZE, k: PAGE_SIZE, signal };
    const hits = await fetchHits(address.query(), address.filters(), page);
    signal.throwIfAborted();
    hits.forEach(addCard);
    results.pages += 1;
    results.hasMore = hits.length === PAGE_SIZE && results.pages < MAX_PAGES;
    byId("more").hidden = !results.hasMore;
  }
  const { size } = results.cards;
  byId("status").textContent = size ? `The best ${size} for ${queryTitle()}` : "Nothing was found.";
}

function addCard(hit) {
  // Files that were indexed since the last page push its hits down into this one.
  if (results.cards.has(hit.id)) return;
  const card = new Card(hit, CARD_ACTIONS);
  results.cards.set(hit.id, card);
  byId("hits").append(card.element);
}

async function showMore() {
  const signal = startWork(showMore);
  const shownCount = results.cards.size;
  try {
    do {
      await loadPages(results.pages + 1, signal);
    } while (results.hasMore && results.cards.size === shownCount);
  } catch (problem) {
    sayFailed(problem, signal);
    return;
  }
  tryAgain = showEntry;
  address.changeEntry({ pages: results.pages });
  const cards = [...results.cards.values()];
  (cards[shownCount] ?? cards.at(-1)).focus();
}

// Add an entry for a search to the history, and show it. An upload's search has a `vector`.
function startSearch(fields, vector = null, filters = takeFilters()) {
  savePlace();
  address.startEntry({ ...fields, where: filters }, { vector });
  results = emptyResults(null); // so that the same search is made afresh
  showEntry();
}

function refilter(filters) {
  startSearch(address.searchFields(), address.state().vector, filters);
}

// Return the filters in force and the one in the filter box, and empty that box.
function takeFilters() {
  const filters = new Set(address.filters());
  const typed = byId("where").value.trim();
  if (typed) filters.add(typed);
  byId("where").value = "";
  return [...filters];
}

function submitSearch(event) {
  event.preventDefault();
  const words = byId("words").value.trim();
  const hasNewFilter = byId("where").value.trim() !== "";
  if (words) startSearch({ q: words });
  else if (hasNewFilter) refilter(takeFilters());
}

function findSimilar(card) {
  const name = `${card.name} ${card.timeRange}`.trim();
  startSearch({ like: card.hit.id, seconds: card.scene.seconds, name });
  byId("status").focus(); // the button that had the focus is gone
}

// Search by an upload. It is sent once: its vector serves for Back, filters and further pages.
async function searchByFile(file) {
  if (!file) return;
  const signal = startWork(() => searchByFile(file));
  byId("status").textContent = `Reading ${file.name}…`;
  try {
    startSearch({ image: file.name }, await fetchVector(file, signal));
  } catch (problem) {
    sayFailed(problem, signal);
  }
}

// The place: how far the page is scrolled, the card with the focus, and each card's scene

function savePlace() {
  clearTimeout(placeTimer);
  if (!isSettled || isClosingPlayer) return;
  const cards = [...results.cards.values()];
  const topOf = (card) => card.element.getBoundingClientRect().top;
  const headerBottom = Math.max(0, document.querySelector("header").getBoundingClientRect().bottom);
  const isInView = (card) => topOf(card) + card.element.offsetHeight / 2 > headerBottom;
  const first = scrollY > 0 ? cards.find(isInView) : null;
  const focused = cards.find((card) => card.element.contains(document.activeElement));
  const changed = cards.filter((card) => card.scene !== card.hit);
  const state = {
    atPixels: first ? topOf(first) : null,
    focused: focused?.hit.id,
    chosen: Object.fromEntries(changed.map((card) => [card.hit.id, card.scene.seconds])),
  };
  address.changeEntry({ at: first?.hit.id ?? null }, state);
}

function restorePlace() {
  const { atPixels, focused, chosen } = address.state();
  for (const [id, card] of results.cards) card.choose(chosen?.[id] ?? card.hit.seconds);
  const first = cardInAddress("at")?.element;
  if (!first) scrollTo(0, 0);
  else if (typeof atPixels !== "number") first.scrollIntoView();
  else scrollBy(0, first.getBoundingClientRect().top - atPixels);
  results.cards.get(focused)?.focus();
  isSettled = true;
}

function cardInAddress(name) {
  return results.cards.get(Number.parseInt(address.field(name)));
}

// The player. It has an entry of its own in the history, so that Back closes it.

function openPlayer(card) {
  savePlace();
  address.branchEntry({ play: card.hit.id, t: card.scene.seconds }, { isOverHits: true });
  showEntry();
}

function showPlayer() {
  const card = cardInAddress("play");
  if (!card) {
    address.changeEntry({ play: null, t: null });
    byId("status").append(". The file that this link plays is no longer among them.");
    return;
  }
  card.choose(Number(address.field("t")));
  byId("unplayable").hidden = true;
  byId("player-similar").onclick = () => findSimilar(card);
  if (!byId("player").open) byId("player").showModal();
  player.play(card, (problem) => {
    byId("unplayable").hidden = false;
    byId("unplayable-why").textContent = problem.message;
    byId("replay").hidden = !problem.mayPass;
    if (problem.kind === "gone") card.note(problem);
    if (problem.kind === "key") askForKey(problem);
  });
}

// Leave the player's entry. The player stays until then, so that no click comes in between.
function closePlayer() {
  if (isClosingPlayer || !address.field("play")) return;
  if (address.state().isOverHits) {
    isClosingPlayer = true;
    history.back();
  } else {
    address.changeEntry({ play: null, t: null }); // it came by a link, so Back would leave the site
    hidePlayer();
    savePlace();
  }
}

function hidePlayer() {
  player.stop();
  byId("player").close();
}

// Failures

function sayFailed(problem, signal) {
  if (signal.aborted) return; // later work has begun
  if (!(problem instanceof Problem)) throw problem;
  byId("status").textContent = `The search failed. ${problem.message}`;
  if (problem.mayPass) report(problem);
  if (problem.kind === "key") askForKey(problem);
}

// Show a problem that may pass in a notice, which stays in view however far the page is scrolled.
function report(problem) {
  const needsKey = problem.kind === "key";
  byId("notice").hidden = false;
  byId("notice-text").textContent = problem.message;
  byId("retry").textContent = needsKey ? "Enter the key" : "Try again";
  byId("retry").onclick = needsKey ? () => askForKey(problem) : recover;
}

function recover() {
  savePlace();
  tryAgain();
}

function askForKey(problem) {
  byId("why-key").textContent = problem.message;
  byId("refused").hidden = true;
  if (!byId("login").open) byId("login").showModal();
}

async function submitKey(event) {
  event.preventDefault();
  try {
    await signIn(byId("key").value);
  } catch (problem) {
    byId("refused").hidden = false;
    byId("refused").textContent = problem.kind === "key" ? "That is not the key." : problem.message;
    return;
  }
  byId("key").value = "";
  byId("login").close();
  recover();
}

// The controls

byId("search").onsubmit = submitSearch;
byId("key-form").onsubmit = submitKey;
byId("more").onclick = showMore;
byId("replay").onclick = recover;
byId("close").onclick = closePlayer;
byId("choose").onclick = () => byId("example").click();
byId("example").onchange = (event) => {
  searchByFile(event.target.files[0]);
  event.target.value = ""; // so that the same file can be chosen again
};
byId("player").oncancel = (event) => {
  event.preventDefault();
  closePlayer();
};
byId("player").onclose = () => {
  if (!byId("player").open) closePlayer(); // a browser may close it without asking
};
byId("player").addEventListener("click", (event) => {
  const isOnBackdrop = event.target === byId("player");
  if (isOnBackdrop) closePlayer();
});
addEventListener("keydown", (event) => {
  const isTyping = event.target instanceof HTMLInputElement;
  if (event.key !== "/" || isTyping || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  byId("words").focus();
  byId("words").select();
});
addEventListener("scroll", () => {
  clearTimeout(placeTimer);
  placeTimer = setTimeout(savePlace, SCROLL_PAUSE_MS);
});
addEventListener("dragover", (event) => event.preventDefault());
addEventListener("drop", (event) => {
  event.preventDefault();
  searchByFile(event.dataTransfer.files[0]);
});
addEventListener("paste", (event) => searchByFile(event.clipboardData.files[0]));
addEventListener("popstate", showEntry);
history.scrollRestoration = "manual"; // the browser would scroll before the hits have come
if (!address.query()) byId("words").focus();
showEntry();
