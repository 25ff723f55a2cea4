// Names and queries reach the page only through textContent and value, and so stay text.
const PAGE = 24;
const LAST = 1000;
const STILL = /\.(a?png|avif|bmp|hei[cf]|jfif|jpe?g?|p[gp]m|tiff?|webp)$/i;
const part = (id) => document.getElementById(id);
const HINT = part("status").textContent;

let current = null; // the search whose hits are shown

async function search(query, offset = 0) {
  current = query;
  part("status").textContent = "Searching…";
  part("more").hidden = true;
  const fields = { ...query.fields, k: PAGE, offset };
  try {
    const response = await (query.file
      ? fetch("/search", { method: "POST", body: asForm({ ...fields, file: query.file }) })
      : fetch(`/search?${new URLSearchParams(fields)}`));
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

function asForm(fields) {
  const form = new FormData();
  for (const [name, value] of Object.entries(fields)) form.append(name, value);
  return form;
}

function card(hit) {
  const item = part("hit").content.cloneNode(true);
  const find = (selector) => item.querySelector(selector);
  const name = hit.path.split("/").pop() || hit.path;
  find(".file").textContent = name;
  find(".file").title = hit.path;
  find(".score").textContent = hit.score.toFixed(3);
  find(".time").textContent = STILL.test(hit.path) ? "" : clock(hit.seconds);
  find("img").src = `/files/${hit.id}/thumbnail?seconds=${hit.seconds}`;
  find("img").onerror = (event) => event.target.replaceWith("no picture");
  find(".picture").setAttribute("aria-label", `Play ${name}`);
  find(".picture").onclick = () => play(hit);
  find(".similar").onclick = () => go({ like: hit.id, seconds: hit.seconds, name });
  return item;
}

function clock(seconds) {
  const whole = Math.floor(seconds);
  return `${Math.floor(whole / 60)}:${String(whole % 60).padStart(2, "0")}`;
}

function play(hit) {
  const shown = document.createElement(STILL.test(hit.path) ? "img" : "video");
  const fail = () => (part("playing").textContent = `${hit.path} cannot be shown from this server`);
  part("playing").textContent = hit.path;
  if (shown.localName === "img") {
    Object.assign(shown, { src: `/files/${hit.id}/thumbnail?side=2048`, alt: hit.path, onerror: fail });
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

// The address holds the search, so that Back and bookmarks work.
function go(fields) {
  history.pushState(null, "", `/?${new URLSearchParams(fields)}`);
  scrollTo(0, 0);
  fromAddress();
}

function fromAddress() {
  const given = new URLSearchParams(location.search);
  const words = given.get("q");
  part("words").value = words ?? "";
  if (words) {
    search({ fields: { q: words }, title: `“${words}”` });
  } else if (given.has("like")) {
    const fields = { like: given.get("like"), seconds: given.get("seconds") ?? 0 };
    search({ fields, title: given.get("name") ?? "that moment" });
  } else {
    current = null;
    part("status").textContent = HINT;
    part("hits").replaceChildren();
    part("more").hidden = true;
  }
}

function byExample(file) {
  if (!file) return;
  history.pushState(null, "", "/");
  part("words").value = "";
  search({ file, title: file.name });
}

part("search").onsubmit = (event) => {
  event.preventDefault();
  if (part("words").value.trim()) go({ q: part("words").value.trim() });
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
  byExample(event.target.files[0]);
  event.target.value = "";
};
part("player").onclose = () => part("stage").replaceChildren();
part("player").onclick = (event) => event.target === part("player") && part("player").close();
addEventListener("dragover", (event) => event.preventDefault());
addEventListener("drop", (event) => {
  event.preventDefault();
  byExample(event.dataTransfer.files[0]);
});
addEventListener("paste", (event) => byExample(event.clipboardData.files[0]));
addEventListener("popstate", fromAddress);
fromAddress();
