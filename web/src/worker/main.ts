// The service worker, which opens the app with no network and shows push messages. It never
// touches the API.

const worker = self as unknown as ServiceWorkerGlobalScope;

const CACHE = "app";
/** If the network takes longer than this to give the page, the cached page is used. */
const PAGE_TIMEOUT_MS = 2500;
const BODY_PREFIXES: Record<string, string> = { needs_you: "Needs you: ", failed: "Failed: " };

interface PushMessage {
  chat?: string;
  kind: string;
  title: string;
  text: string;
}

/** Fetches the page and caches it. Its assets are cached first, so the cached app is complete. */
async function fetchAndCachePage(): Promise<Response> {
  const [page, cache] = await Promise.all([fetch("/"), caches.open(CACHE)]);
  if (!page.ok) throw new Error(`the server answered ${page.status}`);

  const [html, cachedPage] = await Promise.all([page.clone().text(), cache.match("/")]);
  const cachedHtml = await cachedPage?.text();
  if (html === cachedHtml) return page;

  const bundles = html.match(/\/assets\/[\w.-]+/g) ?? [];
  const assets = [...bundles, "/icon.svg"];
  const neededPaths = ["/", ...assets];
  const cached = await cache.keys();
  const outdated = cached.filter(({ url }) => !neededPaths.includes(new URL(url).pathname));

  await cache.addAll(assets);
  await cache.put("/", page.clone());
  await Promise.all(outdated.map((request) => cache.delete(request)));
  return page;
}

/** Returns the page from the network, or the cached one if the network fails or is slow. */
async function servePage(fromNetwork: Promise<Response>): Promise<Response> {
  const cached = await caches.match("/");
  if (!cached) return fromNetwork;
  const afterTimeout = new Promise<Response>((resolve) => {
    setTimeout(() => resolve(cached), PAGE_TIMEOUT_MS);
  });
  return Promise.race([fromNetwork.catch(() => cached), afterTimeout]);
}

async function serveAsset(request: Request): Promise<Response> {
  const cached = await caches.match(request, { ignoreVary: true });
  if (cached) return cached;

  const response = await fetch(request);
  // A page that has wiped its storage must not bring the cache back by showing the icon.
  if (response.ok && (await caches.has(CACHE))) {
    const cache = await caches.open(CACHE);
    await cache.put(request, response.clone());
  }
  return response;
}

function showNotification({ chat, kind, title, text }: PushMessage): Promise<void> {
  const prefix = BODY_PREFIXES[kind] ?? "";
  const options = {
    body: prefix + (text || "Finished."),
    tag: chat ?? kind,
    renotify: true,
    icon: "/icon-192.png",
    data: chat ? `#/chat/${chat}` : "#/",
  };
  return worker.registration.showNotification(title, options);
}

/** Shows a route in the app's window, which is opened if there is none. */
async function openRoute(route: string): Promise<unknown> {
  const [app] = await worker.clients.matchAll({ type: "window" });
  if (!app) return worker.clients.openWindow(`/${route}`);
  app.postMessage(route);
  return app.focus();
}

worker.addEventListener("install", (event) => {
  event.waitUntil(fetchAndCachePage().then(() => worker.skipWaiting()));
});

worker.addEventListener("activate", (event) => event.waitUntil(worker.clients.claim()));

worker.addEventListener("fetch", (event) => {
  const { pathname } = new URL(event.request.url);
  if (pathname === "/") {
    const fromNetwork = fetchAndCachePage();
    event.waitUntil(fromNetwork.catch(() => undefined));
    event.respondWith(servePage(fromNetwork));
  } else if (pathname.startsWith("/assets/") || pathname === "/icon.svg") {
    event.respondWith(serveAsset(event.request));
  }
});

// Every push must show something, or browsers end the subscription. The server holds back those
// that should not be shown.
worker.addEventListener("push", (event) => {
  event.waitUntil(showNotification(event.data?.json() as PushMessage));
});

worker.addEventListener("notificationclick", (event) => {
  event.notification.close();
  event.waitUntil(openRoute(event.notification.data as string));
});
