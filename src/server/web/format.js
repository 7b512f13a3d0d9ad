// Numbers for people.

/** @param {number} count */
export function whole(count) {
  return Math.round(count).toLocaleString("en");
}

/** @param {number} count */
export function compact(count) {
  return count.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 3 });
}

/** @param {number} perSecond */
export function speed(perSecond) {
  return perSecond < 100 ? perSecond.toFixed(1) : whole(perSecond);
}

/** @param {number} bytes */
export function size(bytes) {
  const mebibytes = bytes / 2 ** 20;
  if (mebibytes >= 1024) return `${(mebibytes / 1024).toFixed(2)} GiB`;
  return `${mebibytes.toFixed(mebibytes < 10 ? 1 : 0)} MiB`;
}

/**
 * @param {number} part
 * @param {number} total
 */
export function percent(part, total) {
  return `${total ? Math.floor((100 * part) / total) : 0}%`;
}
