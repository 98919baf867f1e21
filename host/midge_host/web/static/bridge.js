// Asks the bridge, again and again, and puts a failure into words.

export const PATIENCE_MS = 10000;
export const PERIOD_MS = 2000;

export class Refusal extends Error {}

export const cause = (error) =>
  error instanceof Refusal ? error.message : "The bridge does not answer.";

export async function request(path, query, signal = AbortSignal.timeout(PATIENCE_MS)) {
  // A page's address may hold a login, which fetch() does not accept.
  const address = new URL(`${path}?${new URLSearchParams(query)}`, location.origin + location.pathname);
  const response = await fetch(address, { signal });
  if (response.ok) return response;
  const isPlain = response.headers.get("Content-Type")?.startsWith("text/plain");
  const words = isPlain ? (await response.text()).trim().slice(0, 200) : "";
  throw new Refusal(`${words || response.statusText || "The request failed."} (HTTP ${response.status})`);
}

export const get = async (...wanted) => (await request(...wanted)).json();

// Runs a task now, and again after each run. Returns a function that starts it afresh at once.
// The task gets a signal that tells when a newer run has replaced it, and may return a longer pause.
export function repeat(task) {
  let run, timer;

  async function again() {
    run?.abort();
    clearTimeout(timer);
    const { signal } = (run = new AbortController());
    let pause;
    try {
      pause = await task(signal);
    } finally {
      if (!signal.aborted) timer = setTimeout(again, Math.max(PERIOD_MS, pause ?? 0));
    }
  }

  again();
  return again;
}
