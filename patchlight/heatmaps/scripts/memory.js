// What the browser remembers between pages. The pages also work where storage is disabled.
export function recall(key, store = "localStorage") {
  try {
    return JSON.parse(window[store].getItem(`patchlight:${key}`));
  } catch {
    return null;
  }
}

export function remember(key, value, store = "localStorage") {
  try {
    window[store].setItem(`patchlight:${key}`, JSON.stringify(value));
    return true;
  } catch {
    return false;
  }
}

export function forget(key) {
  if (recall(key) !== null) localStorage.removeItem(`patchlight:${key}`);
}

export function recallAll(prefix) {
  try {
    const keys = Object.keys(localStorage).filter((key) => key.startsWith(`patchlight:${prefix}`));
    return keys.map((key) => JSON.parse(localStorage.getItem(key)));
  } catch {
    return [];
  }
}
