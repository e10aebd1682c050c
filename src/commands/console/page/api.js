// The session, and asking the console for a view.

const STORAGE_KEY = "bonafide-console";

export class Refusal extends Error {
  /**
   * @param {number} status Zero if the console itself does not answer.
   * @param {string} message
   */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/**
 * @param {string} path
 * @param {string} secret
 * @param {AbortSignal | null} signal
 */
async function request(path, secret, signal) {
  const response = await fetch(path, { headers: { authorization: `Bearer ${secret}` }, signal }).catch(() => {
    throw new Refusal(0, "`bonafide console` does not answer");
  });
  const body = await response.json().catch(() => null);
  if (!response.ok || !body) throw new Refusal(response.status, body?.error ?? response.statusText);
  return body;
}

/**
 * Unlike a cookie, this storage belongs to one port. All tabs share it.
 * @returns {{session: string, trust_domain: string} | null}
 */
export function session() {
  return JSON.parse(localStorage.getItem(STORAGE_KEY) ?? "null");
}

/**
 * Calls `listener` when another tab signs in, perhaps to another domain's console on the same port.
 * @param {() => void} listener
 */
export function onNewSession(listener) {
  addEventListener("storage", ({ key }) => key === STORAGE_KEY && listener());
}

/** Forgets an earlier console's session, which would make a stolen link look like a console that has ended. */
async function dropEndedSession() {
  const answer = await request("/api/status", session()?.session ?? "", null).catch((refusal) => refusal);
  if (answer instanceof Refusal && answer.status === 401) localStorage.removeItem(STORAGE_KEY);
}

/** Exchanges the link's token for the session, if the address has one. */
export async function signIn() {
  const token = /^#token=(\w+)/.exec(location.hash)?.[1];
  if (!token) return;
  history.replaceState(null, "", "/");
  try {
    localStorage.setItem(STORAGE_KEY, JSON.stringify(await request("/api/session", token, null)));
  } catch (refusal) {
    await dropEndedSession();
    throw refusal;
  }
}

/**
 * @template {keyof import("./types").Views} V
 * @param {V} view
 * @param {Record<string, string>} parameters
 * @param {AbortSignal} signal
 * @returns {Promise<import("./types").Views[V]>}
 */
export function ask(view, parameters, signal) {
  return request(`/api/${view}?${new URLSearchParams(parameters)}`, session()?.session ?? "", signal);
}
