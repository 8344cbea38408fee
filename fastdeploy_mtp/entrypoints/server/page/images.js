// Images that are pasted, dropped or chosen, and wait to go with the next question.
//
// An image is {name, url}. Its data URL is null if it did not fit the tab's storage.
"use strict";

const SENT_AS_THEY_ARE = ["image/jpeg", "image/png", "image/webp", "image/gif"];
// Every question sends the earlier images again, so a photo is not kept at its full size.
const MAX_UNCHANGED_BYTES = 1 << 20;
const MAX_REDRAWN_SIDE = 2048;

const attached = {images: [], reading: 0};

function contentOf({question, images}) {
  const urls = images.map(each => each.url).filter(Boolean);
  if (!urls.length) return question;
  const parts = urls.map(url => ({type: "image_url", image_url: {url}}));
  return question ? [...parts, {type: "text", text: question}] : parts;
}

const withoutPixels = turn => ({...turn, images: turn.images.map(({name}) => ({name, url: null}))});

function pictureOf({name, url}) {
  if (url) return Object.assign(new Image(), {src: url, alt: name});
  const textContent = `${name} was too large to keep, so the model no longer sees it.`;
  return Object.assign(document.createElement("span"), {textContent});
}

function setAttached(images) {
  attached.images = images;
  $("attached").replaceChildren(...images.map(image => {
    const button = Object.assign(document.createElement("button"), {type: "button"});
    button.setAttribute("aria-label", button.title = `Remove ${image.name}`);
    button.append(pictureOf(image), "×");
    button.onclick = () => {
      setAttached(attached.images.filter(each => each !== image));
      $("question").focus();
    };
    return button;
  }));
}

/** Rejects a file that the browser cannot show. */
async function dataUrlOf(file) {
  const url = await new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = reject;
    reader.readAsDataURL(file);
  });
  const image = Object.assign(new Image(), {src: url});
  await image.decode();
  if (SENT_AS_THEY_ARE.includes(file.type) && file.size <= MAX_UNCHANGED_BYTES) return url;
  const scale = Math.min(1, MAX_REDRAWN_SIDE / Math.max(image.width, image.height));
  const [width, height] = [image.width, image.height].map(side => Math.ceil(side * scale));
  const canvas = Object.assign(document.createElement("canvas"), {width, height});
  const pen = canvas.getContext("2d");
  Object.assign(pen, {fillStyle: "white", imageSmoothingQuality: "high"});
  pen.fillRect(0, 0, width, height);
  pen.drawImage(image, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", 0.92);
}

async function attach(files) {
  showProblem("");
  attached.reading += 1;
  for (const file of files) {
    const most = server.model?.max_images;
    const sent = turns.flatMap(turn => turn.images).filter(each => each.url);
    if (sent.length + attached.images.length >= most) {
      showProblem(`A chat may hold ${most} ${most === 1 ? "image" : "images"}, and no more.`);
      break;
    }
    const url = file.type.startsWith("image/") && await dataUrlOf(file).catch(() => null);
    if (url) setAttached([...attached.images, {name: file.name, url}]);
    else showProblem(`${file.name} is not an image that this browser can read.`);
  }
  attached.reading -= 1;
  $("question").focus();
}

const bringsImages = transfer => !$("attach").hidden && transfer.types.includes("Files");

$("attach").onclick = () => $("files").click();
$("files").onchange = () => {
  attach([...$("files").files]);
  $("files").value = ""; // so that the same file can be chosen again
};
document.onpaste = event => {
  const transfer = event.clipboardData;
  // Office programs put a picture of the copied text beside it.
  const isText = ["text/plain", "text/html"].every(type => transfer.types.includes(type));
  if (isText || !bringsImages(transfer)) return;
  event.preventDefault();
  attach([...transfer.files]);
};
document.ondragover = event => {
  if (bringsImages(event.dataTransfer)) event.preventDefault();
};
document.ondrop = event => {
  if (!bringsImages(event.dataTransfer)) return;
  event.preventDefault();
  attach([...event.dataTransfer.files]);
};
