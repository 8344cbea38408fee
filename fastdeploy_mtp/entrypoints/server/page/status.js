// Watches the server: which model it has, whether it is up, and whether it wants a key.
"use strict";

const POLL_MILLISECONDS = 1000;

const server = {model: null, refusedKey: null};

function askForKey(refusedKey) {
  server.refusedKey = refusedKey;
  $("key-form").hidden = false;
  $("key-problem").textContent = refusedKey ? "That key is wrong." : "";
  $("key").setAttribute("aria-invalid", Boolean(refusedKey));
}

async function checkServer() {
  const {key} = api;
  try {
    server.model ??= await api.model();
    $("model").textContent = server.model.id;
    $("attach").hidden = !server.model.max_images;
    const {used, capacity} = await api.cacheUse();
    const [part, whole] = [used, capacity].map(count => count.toLocaleString("en"));
    $("status").textContent = capacity ? `KV cache: ${part} of ${whole} tokens` : "";
    if (key === api.key) acceptKey();
  } catch (error) {
    const isDown = error.kind === "unreachable";
    $("status").textContent = isDown ? "The server cannot be reached." : "";
    if (isDown) server.model = null; // It may come back with another.
    if (error.status === 401 && key === api.key) askForKey(key);
  }
}

function acceptKey() {
  if ($("key-form").contains(document.activeElement)) $("question").focus();
  $("key-form").hidden = true;
  server.refusedKey = null;
}

async function watchServer() {
  // A key that was refused would only fill the server's log.
  if (!document.hidden && api.key !== server.refusedKey) await checkServer();
  setTimeout(watchServer, POLL_MILLISECONDS);
}

function useKey() {
  api.key = $("key").value.trim();
  checkServer();
}

$("key").oninput = () => {
  $("key-problem").textContent = "";
};
$("key").onchange = useKey;
$("key-form").onsubmit = event => {
  event.preventDefault();
  useKey();
};
