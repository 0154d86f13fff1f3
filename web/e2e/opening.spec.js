// The benchmark of opening a long chat. docs/reference/performance.md has the method.

import { api, expect, getChat, sendByApi, test, untilIdle } from "./phone.js";

const ROUNDS = 11;

/** Makes a chat of at least `count` events, in a new sandbox unless one is given. */
async function chatWithEvents(count, sandbox) {
  const created = await api("POST", "/api/v1/agents/coder/chats", { sandbox });
  await sendByApi(created, `many ${count}`);
  await untilIdle(created);

  const chat = await getChat(created);
  expect(chat.last_seq).toBeGreaterThanOrEqual(count);
  return chat;
}

/** Runs in the page. Opens a chat, and returns the milliseconds until its end has been drawn. */
async function timeOpening(chatId) {
  const started = performance.now();
  const nextFrame = () => new Promise(requestAnimationFrame);
  const showsEnd = () => document.querySelector(".rows")?.textContent.includes("that was all");

  location.hash = `#/chat/${chatId}`;
  while (!showsEnd()) await nextFrame();
  await nextFrame();
  return performance.now() - started;
}

function median(numbers) {
  const sorted = [...numbers].sort((a, b) => a - b);
  return sorted[Math.floor(sorted.length / 2)];
}

test("opening a chat of 10,000 events, beside one of 100", async ({ pairedDevice }) => {
  const short = { chat: await chatWithEvents(100), times: [] };
  const long = { chat: await chatWithEvents(10_000, short.chat.sandbox), times: [] };

  let firstLoadBytes;
  for (let round = 0; round < ROUNDS; round++) {
    const phone = await pairedDevice();
    await expect(phone.link(/many/)).toHaveCount(2);
    await phone.untilServiceWorkerReady();
    firstLoadBytes ??= phone.network.received;

    const order = round % 2 === 0 ? [long, short] : [short, long];
    for (const { chat, times } of order) {
      times.push(await phone.page.evaluate(timeOpening, chat.id));
      await phone.link("Back").tap();
      await expect(phone.log).toHaveCount(0);
    }
    await phone.page.close();
  }

  const shortMs = median(short.times);
  const longMs = median(long.times);
  console.log(
    `10,000 events: ${longMs.toFixed(0)} ms; 100 events: ${shortMs.toFixed(0)} ms; ` +
      `ratio ${(longMs / shortMs).toFixed(2)}`,
  );
  console.log(`from a pairing link to the list of chats: ${(firstLoadBytes / 1000).toFixed(0)} kB`);
});
