// What the player shows: a photo, a video from a scene's best moment, or else a preview of that.
// Of an upload, the store keeps only a small picture of each scene, so that is shown.
//
// A hit's times count from the video's first frame, whose own timestamp may be late. Some browsers
// go by those timestamps, some count from 0, and Chromium cannot seek to the end of a late MP4.
// So a late video is played only if the browser's duration shows that it goes by the timestamps.
import { fetchClock, problemWith, thumbnailUrl } from "/page/api.js";
import { PICTURE_SIDE, clockTime } from "/page/cards.js";

const LARGE_SIDE = 2048;
const LEAST_PLAYED_SECONDS = 4; // of a scene
const SCENE_EDGE_SECONDS = 1; // this much of a scene's start may still show the scene before
const CLOCK_TOLERANCE_SECONDS = 1;
const stage = document.getElementById("stage");
const caption = document.getElementById("playing");

let playback = new AbortController();

// Show a card's scene. `onProblem` is called if that fails, at once or later.
export function play(card, onProblem) {
  stop();
  playback = new AbortController();
  const { signal } = playback;
  const fail = (problem) => {
    if (signal.aborted) return;
    stop();
    onProblem(problem);
  };
  const showThumbnailInstead = (problem) => {
    if (signal.aborted || problem.kind !== "refused") return fail(problem);
    stage.replaceChildren();
    caption.textContent = `${card.hit.path} (only a picture of this scene is at hand)`;
    showPicture(card, () => fail(problem));
  };
  caption.textContent = card.hit.path;
  document.getElementById("playing-range").textContent = card.timeRange;
  if (card.isStill) showPicture(card, fail);
  else showVideo(card, fail, signal).catch(showThumbnailInstead);
}

// A video that is only taken off the page goes on loading, and the server would go on rendering.
export function stop() {
  playback.abort();
  for (const media of stage.children) {
    media.onerror = null;
    media.onloadedmetadata = null;
    media.removeAttribute("src");
    if (media instanceof HTMLVideoElement) media.load();
  }
  stage.replaceChildren();
}

function showPicture({ hit, scene }, fail) {
  const image = document.createElement("img");
  image.alt = hit.path;
  image.onerror = () => problemWith(image.src).then(fail);
  image.src = thumbnailUrl(hit, scene, LARGE_SIDE);
  stage.append(image);
}

async function showVideo({ hit, scene }, fail, signal) {
  const video = document.createElement("video");
  video.controls = true;
  video.autoplay = true;
  video.playsInline = true;
  video.poster = thumbnailUrl(hit, scene, PICTURE_SIDE);
  stage.append(video);
  video.focus(); // so that the space bar and the arrows work

  const seconds = startOfPlay(scene);
  const switchToPreview = () => {
    video.onerror = () => problemWith(video.src).then(fail);
    video.onloadedmetadata = null;
    video.src = `/files/${hit.id}/preview?seconds=${seconds}`;
    caption.textContent = `${hit.path} (a silent preview from ${clockTime(seconds)})`;
  };
  const clock = await fetchClock(hit, signal);
  const fileSeconds = Math.max(0, clock.start_seconds + seconds);
  video.onerror = switchToPreview;
  video.onloadedmetadata = () => {
    const hasPicture = video.videoWidth > 0; // a browser may know only the sound's codec
    if (hasPicture && keepsClock(video, clock)) video.currentTime = fileSeconds;
    else switchToPreview();
  };
  video.src = `/files/${hit.id}`; // with no #t=, which Chromium cuts to its first guess of the end
}

// Return the scene's best moment, or an earlier one if the scene would be over at once.
function startOfPlay(scene) {
  const earliest = scene.start_seconds + SCENE_EDGE_SECONDS;
  const latest = scene.end_seconds - LEAST_PLAYED_SECONDS;
  return Math.min(scene.seconds, Math.max(earliest, latest));
}

function keepsClock(video, clock) {
  const startsOnTime = Math.abs(clock.start_seconds) <= CLOCK_TOLERANCE_SECONDS;
  const reachesEnd = video.duration >= clock.end_seconds - CLOCK_TOLERANCE_SECONDS;
  return startsOnTime || (clock.start_seconds > 0 && reachesEnd);
}
