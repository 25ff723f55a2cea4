// The page's calls to the server. Any that fails throws a `Problem`, unless it was aborted.

const OTHER_SCENES = 4; // as many as fit on a card's strip beside its best scene

let wasLetIn = false; // whether the server has ever answered this page

// A failed call. Its message is a sentence for the user, and its `kind` is one of:
//   "key"      the server wants its API key
//   "server"   it is down, busy or in trouble, so a later try may work
//   "gone"     the file is no longer where it was indexed
//   "refused"  the same call would be refused again
export class Problem extends Error {
  constructor(kind, message) {
    super(message);
    this.kind = kind;
  }

  get mayPass() {
    return this.kind === "key" || this.kind === "server";
  }
}

export function fetchHits(query, filters, { offset, k, signal }) {
  const fields = { ...query, where: filters, offset, k, other_scenes: OTHER_SCENES };
  if (query.vector) {
    const headers = { "Content-Type": "application/json" };
    return fetchJson("/search", { method: "POST", headers, body: JSON.stringify(fields), signal });
  }
  return fetchJson(`/search?${toUrlFields(fields)}`, { signal });
}

// Return the vector of an image or a video.
export async function fetchVector(file, signal) {
  const isReadable = await file.slice(0, 1).arrayBuffer().then(() => true, () => false);
  if (!isReadable) throw new Problem("refused", `${file.name} cannot be read.`); // such as a folder
  const body = new FormData();
  body.append("file", file);
  const reply = await fetchJson("/v1/embeddings", { method: "POST", body, signal });
  return reply.data[0].embedding;
}

// Return when a video's frames start and end, by its own timestamps.
export function fetchClock(hit, signal) {
  return fetchJson(`/files/${hit.id}/clock`, { signal });
}

// Trade the key for a session cookie.
export async function signIn(key) {
  const isAscii = /^[ -~]*$/.test(key); // as every key is. `fetch` would throw on any other
  if (!isAscii) throw new Problem("key", "That is not the key.");
  await call("/session", { method: "POST", headers: { Authorization: `Bearer ${key}` } });
}

// Return why an image or a video did not load, which its element does not tell.
export async function problemWith(url) {
  try {
    await call(url);
    return new Problem("server", "The connection to the server was interrupted.");
  } catch (problem) {
    return problem;
  }
}

export function thumbnailUrl(hit, scene, side) {
  return `/files/${hit.id}/thumbnail?seconds=${scene.seconds}&side=${side}`;
}

// Return fields as URLSearchParams. A list comes once for each value, and a null is left out.
export function toUrlFields(fields) {
  const urlFields = new URLSearchParams();
  for (const [name, given] of Object.entries(fields)) {
    for (const value of [given ?? []].flat()) urlFields.append(name, value);
  }
  return urlFields;
}

async function fetchJson(url, options) {
  const response = await call(url, options);
  return response.json().catch(throwUnanswered);
}

async function call(url, options) {
  const response = await fetch(url, options).catch(throwUnanswered);
  if (!response.ok) throw await problemIn(response);
  wasLetIn = true;
  return response;
}

function throwUnanswered(error) {
  if (error.name === "AbortError") throw error;
  throw new Problem("server", "The server is down, or cannot be reached.");
}

async function problemIn(response) {
  const { status } = response;
  const body = await response.json().catch(() => null);
  const error = body?.error ?? { message: `status ${status}` }; // a proxy sends a page of its own
  if (status === 401) {
    const hasLapsed = wasLetIn || error.code === "session_lapsed";
    if (hasLapsed) return new Problem("key", "Your key has lapsed. Sign in again.");
    return new Problem("key", "This server needs its key.");
  }
  if (error.code === "file_gone") {
    return new Problem("gone", "The file has moved, changed or gone since it was indexed.");
  }
  if (status >= 500 && !body?.error) {
    return new Problem("server", `The server is down, or cannot be reached (${error.message}).`);
  }
  const kind = status === 429 || status >= 500 ? "server" : "refused";
  return new Problem(kind, `The server says: ${error.message}`);
}
