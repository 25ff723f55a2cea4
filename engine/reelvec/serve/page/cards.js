// A hit's card: the picture of one scene, and a strip of all its video's matching scenes.
import { problemWith, thumbnailUrl } from "/page/api.js";
import { STILL_SUFFIXES } from "/page/suffixes.js";

export const PICTURE_SIDE = 480;
const STRIP_SIDE = 160;
const PICTURE_NOTES = { gone: "This file has moved, changed or gone", refused: "No picture" };

// `actions` has `play(card)`, `findSimilar(card)` and `report(problem)`.
export class Card {
  #actions;
  #tiles = new Map(); // the strip's buttons, by their scenes
  #imagesToReload = new Set(); // those that failed for a reason that may pass

  constructor(hit, actions) {
    this.#actions = actions;
    this.hit = hit;
    this.name = hit.path.split("/").pop() || hit.path;
    this.scenes = [hit, ...hit.other_scenes].sort((a, b) => a.start_seconds - b.start_seconds);
    this.element = fromTemplate("hit");
    this.#find(".file").textContent = this.name;
    this.#find(".file").title = hit.path;
    this.#find(".picture").setAttribute("aria-label", `Play ${this.name}`);
    this.#find(".picture").onclick = () => actions.play(this);
    this.#find(".similar").onclick = () => actions.findSimilar(this);
    this.#find(".strip").setAttribute("aria-label", `Matching scenes of ${this.name}`);
    if (this.scenes.length > 1) this.scenes.forEach((scene) => this.#addTile(scene));
    this.#show(hit);
  }

  get isStill() {
    return STILL_SUFFIXES.some((suffix) => this.hit.path.toLowerCase().endsWith(suffix));
  }

  // The time range of the scene that is shown, or "" for a photo or an imported vector.
  get timeRange() {
    return this.isStill || !this.scene.end_seconds ? "" : timeRange(this.scene);
  }

  // Show the scene that holds a moment, if the card has one.
  choose(seconds) {
    const holdsMoment = (scene) => scene.start_seconds <= seconds && seconds < scene.end_seconds;
    const scene = this.scenes.find(holdsMoment);
    if (scene && scene !== this.scene) this.#show(scene);
  }

  focus() {
    if (this.element.contains(document.activeElement)) return;
    this.#find(".picture").focus({ preventScroll: true });
  }

  // Write on the picture why the file cannot be shown.
  note(problem) {
    this.#find(".note").textContent = PICTURE_NOTES[problem.kind] ?? "Not loaded";
  }

  reloadFailedPictures() {
    for (const image of [...this.#imagesToReload]) this.#load(image, image.src);
  }

  #addTile(scene) {
    const tile = fromTemplate("scene");
    tile.title = timeRange(scene);
    tile.setAttribute("aria-label", `Play ${timeRange(scene)} of ${this.name}`);
    tile.querySelector("span").textContent = clockTime(scene.start_seconds);
    tile.onclick = () => {
      this.#show(scene);
      this.#actions.play(this);
    };
    this.#load(tile.querySelector("img"), thumbnailUrl(this.hit, scene, STRIP_SIDE));
    this.#tiles.set(scene, tile);
    this.#find(".strip").append(tile);
  }

  #show(scene) {
    this.scene = scene;
    this.#find(".score").textContent = scene.score.toFixed(3);
    this.#find(".time").textContent = this.timeRange;
    this.#load(this.#find(".picture img"), thumbnailUrl(this.hit, scene, PICTURE_SIDE));
    for (const [other, tile] of this.#tiles) tile.setAttribute("aria-current", other === scene);
  }

  #load(image, url) {
    const isMainPicture = image.closest(".picture") !== null;
    if (isMainPicture) this.#find(".note").textContent = "";
    this.#imagesToReload.delete(image);
    image.hidden = false;
    image.onerror = async () => {
      image.hidden = true;
      const problem = await problemWith(url);
      const isStale = !this.element.isConnected || !image.hidden;
      if (isStale) return;
      if (isMainPicture) this.note(problem);
      if (!problem.mayPass) return;
      this.#imagesToReload.add(image);
      this.#actions.report(problem);
    };
    image.src = url;
  }

  #find(selector) {
    return this.element.querySelector(selector);
  }
}

// Return a time as M:SS, or from an hour on as H:MM:SS.
export function clockTime(seconds) {
  const whole = Math.round(seconds);
  const hours = Math.floor(whole / 3600);
  const minutes = Math.floor(whole / 60) % 60;
  const twoDigits = (number) => String(number).padStart(2, "0");
  const start = hours ? `${hours}:${twoDigits(minutes)}` : minutes;
  return `${start}:${twoDigits(whole % 60)}`;
}

function timeRange(scene) {
  const end = Math.max(scene.end_seconds, Math.round(scene.start_seconds) + 1);
  return `${clockTime(scene.start_seconds)}–${clockTime(end)}`;
}

function fromTemplate(id) {
  return document.importNode(document.getElementById(id).content.firstElementChild, true);
}
