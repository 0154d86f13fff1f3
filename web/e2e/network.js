// What stands between a browser and the server, and a push service. Both are on loopback.

import crypto from "node:crypto";
import { once } from "node:events";
import http from "node:http";
import net from "node:net";
import { buffer } from "node:stream/consumers";
import { expect } from "@playwright/test";
import ece from "http_ece";

/** A relay that can be cut, as a phone's network is: with no word to the browser that it is offline. */
export async function startRelay() {
  const sockets = new Set();
  const relay = {
    isDown: false,
    received: 0,
    cutEvery: Infinity,
    loseAnswersTo: undefined,
    lost: 0,
  };
  const server = net.createServer((near) => {
    const far = net.connect(new URL(process.env.DORMOUSE_URL).port, "127.0.0.1");
    const drop = () => [near, far].forEach((socket) => socket.destroy());
    let [left, asked] = [undefined, ""];
    for (const socket of [near, far]) socket.on("error", drop);
    sockets.add(near.on("close", drop));
    if (relay.isDown) return drop();
    near
      .on("data", (data) => (asked = /^[A-Z]+ \S+/.exec(data.toString("latin1"))?.[0] ?? asked))
      .pipe(far);
    far
      .on("end", () => near.end())
      .on("data", (data) => {
        if (relay.loseAnswersTo?.test(asked)) return (relay.lost++, drop());
        relay.received += data.length;
        if (asked.includes("/events") && relay.cutEvery < Infinity)
          left = (left ?? relay.cutEvery) - data.length;
        if (left < 0)
          return (relay.lost++, far.destroy(), near.end(data.subarray(0, data.length + left)));
        near.write(data);
      });
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  const cut = () => ((relay.isDown = true), sockets.forEach((socket) => socket.destroy()));
  const url = `http://127.0.0.1:${server.address().port}`;
  return Object.assign(relay, {
    url,
    cut,
    mend: () => (relay.isDown = false),
    close: () => (cut(), server.close()),
  });
}

/** The server reaches it as https://push.test. It checks each sender's signature, and decrypts as a browser would. */
export async function startPushService() {
  const [keys, auth] = [
    crypto.createECDH("prime256v1"),
    crypto.randomBytes(16).toString("base64url"),
  ];
  const subscription = {
    endpoint: "https://push.test/box/1",
    keys: { p256dh: keys.generateKeys("base64url"), auth },
  };
  const service = { subscription, messages: [], statuses: [], senderKey: undefined };
  const server = http.createServer(async (request, response) => {
    const [, signed, signature, key] = /^vapid t=(.*)\.(.*), k=(.*)$/.exec(
      request.headers.authorization,
    );
    const [x, y] = [1, 33].map((start) =>
      Buffer.from(key, "base64url")
        .subarray(start, start + 32)
        .toString("base64url"),
    );
    const signer = {
      key: { kty: "EC", crv: "P-256", x, y },
      format: "jwk",
      dsaEncoding: "ieee-p1363",
    };
    expect(
      crypto.verify("sha256", Buffer.from(signed), signer, Buffer.from(signature, "base64url")),
    ).toBe(true);
    expect(JSON.parse(Buffer.from(signed.split(".")[1], "base64url")).aud).toBe(
      "https://push.test",
    );
    expect([key, request.url, request.headers["content-encoding"]]).toEqual([
      service.senderKey,
      "/box/1",
      "aes128gcm",
    ]);
    const message = JSON.parse(
      ece.decrypt(await buffer(request), {
        version: "aes128gcm",
        privateKey: keys,
        authSecret: auth,
      }),
    );
    response.statusCode = service.statuses.shift() ?? 201;
    if (response.statusCode === 201) service.messages.push(message);
    response.end();
  });
  await once(server.listen(process.env.PUSH_PORT, "127.0.0.1"), "listening");
  return Object.assign(service, { close: () => (server.closeAllConnections(), server.close()) });
}
