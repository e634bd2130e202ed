// Fetches the page again and again, and replaces the sections that have changed.
"use strict";

const PERIOD_MS = 1000;
const PATIENCE_MS = 20000;

// A cookie has the token by now, so the address need not show it.
const address = new URL(location.href);
address.searchParams.delete("token");
history.replaceState(null, "", address);

function isInUse(section) {
  const selection = getSelection();
  const typed = document.activeElement;
  return (!selection.isCollapsed && selection.containsNode(section, true))
    || (typed.tagName === "INPUT" && section.contains(typed));
}

function adopt(fresh) {
  const main = document.querySelector("main");
  const ids = (parent) => Array.from(parent.children, (section) => section.id).join();
  if (ids(main) !== ids(fresh)) {
    return main.replaceWith(fresh);
  }
  for (const section of Array.from(fresh.children)) {
    const old = document.getElementById(section.id);
    if (!old.isEqualNode(section) && !isInUse(old)) {
      old.replaceWith(section);
    }
  }
}

async function refresh() {
  const began = performance.now();
  const link = document.getElementById("link");
  try {
    if (!document.hidden) {
      const response = await fetch(address, { signal: AbortSignal.timeout(PATIENCE_MS) });
      const text = await response.text();
      if (response.ok) {
        adopt(new DOMParser().parseFromString(text, "text/html").querySelector("main"));
      }
      link.textContent = response.ok ? "" : text;
    }
  } catch {
    link.textContent = "the dispatcher is away; this is what it last showed";
  }
  // A large cluster's page takes longer to make, and must not keep its dispatcher busy.
  setTimeout(refresh, Math.min(Math.max(PERIOD_MS, 4 * (performance.now() - began)), PATIENCE_MS));
}

setTimeout(refresh, PERIOD_MS);
