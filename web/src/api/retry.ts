// Decides when to try again after the network has failed.

const FIRST_DELAY_MS = 250;
const MAX_DELAY_MS = 5000;

/** The server sends something every 15 s, so a connection that is silent for this long is dead. */
export const SILENCE_TIMEOUT_MS = 40_000;

/** Calls back when the network or the app comes back. Old connections are likely dead by then. */
export function onResume(callback: () => void, signal?: AbortSignal): void {
  const onVisibilityChange = (): void => {
    if (!document.hidden) callback();
  };
  addEventListener("online", callback, { signal });
  document.addEventListener("visibilitychange", onVisibilityChange, { signal });
}

export function untilResumed(signal: AbortSignal): Promise<void> {
  return new Promise((resolve) => onResume(resolve, signal));
}

/** Waits twice as long after each failure. The wait ends when the network or the app comes back. */
export async function backOff(failures: number): Promise<void> {
  const delay = Math.min(FIRST_DELAY_MS * 2 ** failures, MAX_DELAY_MS);
  const listeners = new AbortController();
  await new Promise<void>((resolve) => {
    setTimeout(resolve, delay);
    onResume(resolve, listeners.signal);
  });
  listeners.abort();
}
