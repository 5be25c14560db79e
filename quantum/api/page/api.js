// Calling the API. The token is kept for this tab alone, and travels only in a header.

const KEY = "quantum-token";
const PATIENCE_MS = 30_000;

export const token = {
  get: () => sessionStorage.getItem(KEY),
  set: (secret) => sessionStorage.setItem(KEY, secret),
  forget: () => sessionStorage.removeItem(KEY),
};

export class Refusal extends Error {
  /** With no answer at all, the status is 0. */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export function get(path, query) {
  const given = Object.entries(query).filter(([, value]) => value);
  return call(`${path}?${new URLSearchParams(given)}`, {});
}

export const post = (path, body) => call(path, { method: "POST", body: JSON.stringify(body) });

async function call(path, options) {
  const headers = { "X-Auth-Token": token.get(), "Content-Type": "application/json" };
  const signal = AbortSignal.timeout(PATIENCE_MS);
  const response = await fetch(`v2.0/${path}`, { ...options, headers, signal, redirect: "error" }).catch(() => {
    throw new Refusal(0, "The server does not answer.");
  });
  const body = await response.json().catch(() => null);
  if (response.ok && body) return body;
  throw new Refusal(response.status, body?.NeutronError?.message ?? `The server's answer (${response.status}) cannot be read.`);
}
