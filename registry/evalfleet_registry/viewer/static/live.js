// Shows times in the reader's zone, and keeps a page marked `data-live` up to date. Pages work without it.
"use strict";

const INTERVAL_MS = 2000;

function localize(root) {
  const two = (number) => String(number).padStart(2, "0");
  for (const time of root.querySelectorAll("time[datetime]")) {
    const at = new Date(time.dateTime);
    time.title = time.textContent;
    time.textContent =
      `${at.getFullYear()}-${two(at.getMonth() + 1)}-${two(at.getDate())} ` +
      `${two(at.getHours())}:${two(at.getMinutes())}`;
  }
}

// Changes only what differs, so that focus, scrolling, typed text and open sections survive.
function patch(shown, fresh) {
  if (shown.isEqualNode(fresh)) return;
  if (shown.nodeName !== fresh.nodeName || shown.id !== fresh.id) return shown.replaceWith(fresh);
  if (shown.nodeType !== Node.ELEMENT_NODE) return void (shown.nodeValue = fresh.nodeValue);
  for (const name of new Set([...shown.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === shown.getAttribute(name)) continue;
    if (value === null) shown.removeAttribute(name);
    else shown.setAttribute(name, value);
  }
  const wanted = [...fresh.childNodes];
  const ids = new Set(wanted.map((node) => node.id));
  for (const child of [...shown.children]) if (child.id && !ids.has(child.id)) child.remove();
  wanted.forEach((node, index) => {
    const current = shown.childNodes[index] ?? null;
    const twin = node.id ? [...shown.children].find((child) => child.id === node.id) : current?.id ? null : current;
    if (!twin) return void shown.insertBefore(node, current);
    while (twin.previousSibling !== (shown.childNodes[index - 1] ?? null)) twin.previousSibling.remove();
    patch(twin, node);
  });
  while (shown.childNodes.length > wanted.length) shown.lastChild.remove();
}

async function refresh(main) {
  const response = await fetch(location.href, { signal: AbortSignal.timeout(30000) });
  if (response.status === 401) return location.reload();
  if (!response.ok) throw new Error(response.statusText);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  localize(page);
  document.title = page.title;
  patch(main, page.querySelector("main"));
}

async function follow(main, notice) {
  let tookMs = 0;
  while (main.hasAttribute("data-live")) {
    // A slow page is asked for less often, so that watching never starves the run.
    await new Promise((resolve) => setTimeout(resolve, Math.max(INTERVAL_MS, 5 * Math.min(tookMs, 5000))));
    if (document.hidden) continue;
    const started = performance.now();
    try {
      await refresh(main);
      notice.textContent = "";
    } catch {
      notice.textContent = "Not updating: the server does not answer";
    }
    tookMs = performance.now() - started;
  }
}

localize(document);
follow(document.querySelector("main"), document.getElementById("connection"));
