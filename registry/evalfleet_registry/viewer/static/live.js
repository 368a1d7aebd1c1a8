// Shows times in the reader's zone, and keeps a page marked `data-live` up to date. Pages work without it.
"use strict";

const INTERVAL_MS = 2000;

function localize(root) {
  const two = (number) => String(number).padStart(2, "0");
  for (const time of root.querySelectorAll("time[datetime]")) {
    const at = new Date(time.dateTime);
    time.title = time.textContent;
    const day = `${at.getFullYear()}-${two(at.getMonth() + 1)}-${two(at.getDate())}`;
    time.textContent = time.matches(".day") ? day : `${day} ${two(at.getHours())}:${two(at.getMinutes())}`;
  }
}

// What an element is known by from one update to the next, wherever it then stands.
const KNOWN = "[id], [name], option, summary";

function keyOf(element) {
  if (element.id) return `#${element.id}`;
  if (element.matches("summary")) return `summary ${element.textContent}`;
  const byValue = element.matches("option, [type=checkbox], [type=radio]");
  return `${element.nodeName} ${element.getAttribute("name")} ${byValue ? element.value : ""}`;
}

function keysIn(element) {
  return (element.matches(KNOWN) ? [element] : [...element.querySelectorAll(KNOWN)]).map(keyOf);
}

// Maps each fresh child to the shown one that is, or that holds, the same known element.
function twinsOf(shown, fresh) {
  const holders = new Map();
  for (const child of [...shown.children].reverse()) for (const key of keysIn(child)) holders.set(key, child);
  const [twins, free] = [new Map(), new Set(shown.children)];
  for (const child of fresh.children) {
    const candidates = keysIn(child).map((key) => holders.get(key));
    const twin = candidates.find((one) => free.has(one) && one.nodeName === child.nodeName && one.id === child.id);
    if (free.delete(twin)) twins.set(child, twin);
  }
  return twins;
}

function patchChildren(shown, fresh) {
  const [wanted, twins] = [[...fresh.childNodes], twinsOf(shown, fresh)];
  const kept = new Set(twins.values());
  const isPlain = (node) => !node.matches?.("[id], [name], option");
  for (const child of [...shown.children]) if (!kept.has(child) && !isPlain(child)) child.remove();
  wanted.forEach((node, index) => {
    while (twins.has(node) && !kept.has(shown.childNodes[index])) shown.childNodes[index].remove();
    const current = shown.childNodes[index] ?? null;
    const fits = current?.nodeName === node.nodeName && !kept.has(current) && isPlain(node);
    const twin = twins.get(node) ?? (fits ? current : node);
    if (twin !== current) shown.insertBefore(twin, current);
    if (twin !== node) patch(twin, node);
  });
  while (shown.childNodes.length > wanted.length) shown.lastChild.remove();
}

// Changes only what differs, so that choices, focus, scrolling, typed text and open sections survive.
function patch(shown, fresh) {
  if (shown.isEqualNode(fresh)) return;
  if (shown.nodeType !== Node.ELEMENT_NODE) return void (shown.nodeValue = fresh.nodeValue);
  for (const name of new Set([...shown.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || name === "selected" || value === shown.getAttribute(name)) continue;
    if (value === null) shown.removeAttribute(name);
    else shown.setAttribute(name, value);
  }
  const chosen = shown.selectedOptions?.[0];
  if (chosen && ![...fresh.options].some((one) => one.value === chosen.value)) fresh.append(chosen.cloneNode(true));
  patchChildren(shown, fresh);
  if (chosen && shown.value !== chosen.value) shown.value = chosen.value;
}

async function refresh(main) {
  const response = await fetch(location.href, { signal: AbortSignal.timeout(30000) });
  if (response.status === 401) return location.reload();
  if (!response.ok) throw new Error(response.statusText);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  localize(page);
  document.title = page.title;
  const focused = document.activeElement;
  patch(main, page.querySelector("main"));
  // An element loses the focus when it is moved.
  if (focused !== document.activeElement) focused?.focus({ preventScroll: true });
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
