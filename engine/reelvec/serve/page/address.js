// The page's memory: all that it shows follows from the current entry of the browser's history.
//
// An entry's address holds what a link can share:
//   q, or like, seconds and name   the query: words, or a moment of a stored file
//   image                          or the name of an upload, which a link cannot carry
//   where                          each filter
//   pages                          how many pages of hits are shown, if more than one
//   at                             the id of the first hit in view, if the page is scrolled
//   play and t                     the id of the hit in the player, and the moment
//
// Its state holds what only this tab needs:
//   vector       the upload's
//   atPixels     how far the hit `at` is from the top of the window
//   focused      the id of the hit whose card has the keyboard's focus
//   chosen       the moments of the scenes that were chosen on strips, by their hits' ids
//   isOverHits   whether the entry before it is the same search with the player closed
import { toUrlFields } from "/page/api.js";

const SEARCH_FIELDS = ["q", "like", "seconds", "name", "image"];

export function field(name) {
  return new URLSearchParams(location.search).get(name);
}

export function state() {
  return history.state ?? {};
}

export function filters() {
  return new URLSearchParams(location.search).getAll("where");
}

// Return the fields of the address that say what is searched for.
export function searchFields() {
  return Object.fromEntries(SEARCH_FIELDS.map((name) => [name, field(name)]));
}

// Return the query as the API takes it, or null if there is none.
export function query() {
  if (field("q")) return { q: field("q") };
  if (field("like")) return { like: field("like"), seconds: field("seconds") ?? 0 };
  if (state().vector) return { vector: state().vector };
  return null;
}

// Add an entry that has only these fields and this state.
export function startEntry(fields, newState) {
  history.pushState(newState, "", toUrl(toUrlFields(fields)));
}

// Add an entry that is the current one with some changes. A null removes a field.
export function branchEntry(fields, stateChanges) {
  history.pushState({ ...state(), ...stateChanges }, "", changedUrl(fields));
}

// Make such changes to the current entry.
export function changeEntry(fields, stateChanges) {
  history.replaceState({ ...state(), ...stateChanges }, "", changedUrl(fields));
}

function changedUrl(changes) {
  const fields = new URLSearchParams(location.search);
  for (const [name, value] of Object.entries(changes)) {
    if (value === null) fields.delete(name);
    else fields.set(name, value);
  }
  return toUrl(fields);
}

function toUrl(fields) {
  const text = fields.toString();
  return text ? `/?${text}` : "/";
}
