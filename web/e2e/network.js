// A relay between a browser and the server, and a push service. Both listen on loopback.

import crypto from "node:crypto";
import { once } from "node:events";
import http from "node:http";
import net from "node:net";
import { buffer } from "node:stream/consumers";
import { expect } from "@playwright/test";
import ece from "http_ece";

/** Connects a browser's socket to the server, with the faults that `relay` asks for. */
function forward(client, relay) {
  const upstream = net.connect(new URL(process.env.DORMOUSE_URL).port, "127.0.0.1");
  const drop = () => {
    client.destroy();
    upstream.destroy();
  };
  client.on("error", drop);
  client.on("close", drop);
  upstream.on("error", drop);
  if (relay.isDown) {
    drop();
    return;
  }

  // The method and path of the latest request.
  let requestLine = "";
  client.on("data", (data) => {
    requestLine = /^[A-Z]+ \S+/.exec(data.toString("latin1"))?.[0] ?? requestLine;
  });
  client.pipe(upstream);

  let bytesUntilCut;
  upstream.on("end", () => client.end());
  upstream.on("data", (data) => {
    if (relay.loseAnswersTo?.test(requestLine)) {
      relay.lost++;
      drop();
      return;
    }

    relay.received += data.length;
    if (requestLine.includes("/events") && relay.cutEvery < Infinity) {
      bytesUntilCut = (bytesUntilCut ?? relay.cutEvery) - data.length;
    }
    if (bytesUntilCut < 0) {
      relay.lost++;
      upstream.destroy();
      client.end(data.subarray(0, data.length + bytesUntilCut));
      return;
    }
    client.write(data);
  });
}

/** Starts a relay that can be cut as a phone's network is, without the browser being told. */
export async function startRelay() {
  const clients = new Set();
  const server = net.createServer((client) => {
    clients.add(client);
    forward(client, relay);
  });

  const relay = {
    url: undefined,
    isDown: false,
    /** How many bytes have come from the server. */
    received: 0,
    /** Streams of events are cut after this many bytes. */
    cutEvery: Infinity,
    /** Requests that match this pattern reach the server, but their answers are lost. */
    loseAnswersTo: undefined,
    /** How many connections `cutEvery` and `loseAnswersTo` have broken. */
    lost: 0,
    cut() {
      relay.isDown = true;
      for (const client of clients) client.destroy();
    },
    mend() {
      relay.isDown = false;
    },
    close() {
      relay.cut();
      server.close();
    },
  };

  await once(server.listen(0, "127.0.0.1"), "listening");
  relay.url = `http://127.0.0.1:${server.address().port}`;
  return relay;
}

/** Checks a VAPID `Authorization` header, and returns the public key that signed it. */
function verifyVapid(authorization) {
  const [, signed, signature, key] = /^vapid t=(.*)\.(.*), k=(.*)$/.exec(authorization);

  // The key is an uncompressed point: one byte of type, then 32 each of x and y.
  const point = Buffer.from(key, "base64url");
  const x = point.subarray(1, 33).toString("base64url");
  const y = point.subarray(33, 65).toString("base64url");
  const signer = {
    key: { kty: "EC", crv: "P-256", x, y },
    format: "jwk",
    dsaEncoding: "ieee-p1363",
  };
  const signatureBytes = Buffer.from(signature, "base64url");
  expect(crypto.verify("sha256", Buffer.from(signed), signer, signatureBytes)).toBe(true);

  const claims = JSON.parse(Buffer.from(signed.split(".")[1], "base64url"));
  expect(claims.aud).toBe("https://push.test");
  return key;
}

/**
 * Starts a push service, which the server reaches as https://push.test. It checks each sender's
 * signature, and decrypts each message as a browser would.
 */
export async function startPushService() {
  const keys = crypto.createECDH("prime256v1");
  const auth = crypto.randomBytes(16).toString("base64url");

  const server = http.createServer(async (request, response) => {
    expect(verifyVapid(request.headers.authorization)).toBe(service.senderKey);
    expect(request.url).toBe("/box/1");
    expect(request.headers["content-encoding"]).toBe("aes128gcm");

    const body = await buffer(request);
    const text = ece.decrypt(body, { version: "aes128gcm", privateKey: keys, authSecret: auth });
    const message = JSON.parse(text);
    response.statusCode = service.statuses.shift() ?? 201;
    if (response.statusCode === 201) service.messages.push(message);
    response.end();
  });

  const service = {
    subscription: {
      endpoint: "https://push.test/box/1",
      keys: { p256dh: keys.generateKeys("base64url"), auth },
    },
    /** The messages that were accepted. */
    messages: [],
    /** The statuses of the next answers. Once these are used up, messages are accepted. */
    statuses: [],
    /** The key that the app subscribed with, and that every message must be signed by. */
    senderKey: undefined,
    close() {
      server.closeAllConnections();
      server.close();
    },
  };

  await once(server.listen(process.env.PUSH_PORT, "127.0.0.1"), "listening");
  return service;
}
