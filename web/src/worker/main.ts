// The service worker: it opens the app with no network, and shows push messages. It never touches the API.

const worker = self as unknown as ServiceWorkerGlobalScope;
const CACHE = "app";
/** A network that takes longer than this over the page is as good as none. */
const PATIENCE_MS = 2500;
const LEADS: Record<string, string> = { needs_you: "Needs you: ", failed: "Failed: " };

interface News {
  chat?: string;
  kind: string;
  title: string;
  text: string;
}

/** The page is stored only once all that it needs is, so the stored app is always whole. */
async function refresh(): Promise<Response> {
  const [page, cache] = await Promise.all([fetch("/"), caches.open(CACHE)]);
  if (!page.ok) throw new Error(`the server answered ${page.status}`);
  const [html, old] = await Promise.all([
    page.clone().text(),
    cache.match("/").then((stored) => stored?.text()),
  ]);
  if (html !== old) {
    const needed = [...(html.match(/\/assets\/[\w.-]+/g) ?? []), "/icon.svg"];
    const outdated = (await cache.keys()).filter(
      ({ url }) => !["/", ...needed].includes(new URL(url).pathname),
    );
    await cache.addAll(needed);
    await cache.put("/", page.clone());
    await Promise.all(outdated.map((request) => cache.delete(request)));
  }
  return page;
}

async function open(fresh: Promise<Response>): Promise<Response> {
  const stored = await caches.match("/");
  if (!stored) return fresh;
  return Promise.race([
    fresh.catch(() => stored),
    new Promise<Response>((done) => setTimeout(done, PATIENCE_MS, stored)),
  ]);
}

async function asset(request: Request): Promise<Response> {
  const stored = await caches.match(request, { ignoreVary: true });
  if (stored) return stored;
  const fresh = await fetch(request);
  // A page that has wiped itself must not bring the cache back by showing the icon.
  if (fresh.ok && (await caches.has(CACHE)))
    await (await caches.open(CACHE)).put(request, fresh.clone());
  return fresh;
}

worker.addEventListener("install", (event) =>
  event.waitUntil(refresh().then(() => worker.skipWaiting())),
);
worker.addEventListener("activate", (event) => event.waitUntil(worker.clients.claim()));

worker.addEventListener("fetch", (event) => {
  const { pathname } = new URL(event.request.url);
  if (pathname === "/") {
    const fresh = refresh();
    event.waitUntil(fresh.catch(() => undefined));
    event.respondWith(open(fresh));
  } else if (pathname.startsWith("/assets/") || pathname === "/icon.svg") {
    event.respondWith(asset(event.request));
  }
});

// Every push shows something, or browsers end the subscription. Holding one back is the server's job.
worker.addEventListener("push", (event) => {
  const { chat, kind, title, text } = event.data?.json() as News;
  const body = (LEADS[kind] ?? "") + (text || "Finished.");
  const options = {
    body,
    tag: chat ?? kind,
    renotify: true,
    icon: "/icon-192.png",
    data: chat ? `#/chat/${chat}` : "#/",
  };
  event.waitUntil(worker.registration.showNotification(title, options));
});

worker.addEventListener("notificationclick", (event) => {
  event.notification.close();
  const show = async (place: string): Promise<unknown> => {
    const [app] = await worker.clients.matchAll({ type: "window" });
    app?.postMessage(place);
    return app ? app.focus() : worker.clients.openWindow(`/${place}`);
  };
  event.waitUntil(show(event.notification.data as string));
});
