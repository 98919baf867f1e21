// An emulated Pico, whose USB console is a TCP port on loopback. emulator.py drives it.
//
//     node emulator.mjs FOLDER_WITH_RP2040JS BOOT_ROM FLASH_IMAGE [TAP_DESCRIPTOR PCAP_FILE]
//
// Each line of stdin is a command, as a JSON array, and is answered by a line with the state.
// The emulator ends when stdin does. As on USB, a reset or a power cut drops the connection.

import fs from 'node:fs';
import { createRequire } from 'node:module';
import net from 'node:net';
import path from 'node:path';
import readline from 'node:readline';

import { Chip } from './chip.mjs';
import { Flash } from './flash.mjs';
import { Profile } from './profile.mjs';
import { Radio } from './radio.mjs';

const STEPS_PER_SLICE = 100_000;
const MAX_CATCH_UP_NS = 20e6;

const [modules, romFile, imageFile, tap, captureFile] = process.argv.slice(2);
const rp2040js = createRequire(path.join(modules, 'index.js'))('rp2040js');
const rom = fs.readFileSync(romFile);
const flash = new Flash(fs.readFileSync(imageFile));
const radio = tap && new Radio(Number(tap), captureFile);

let chip = null;
let boots = 0;
let connection = null;
let input = Buffer.alloc(0);
let output = [];
let wallOriginNs = 0;

const wallNs = () => performance.now() * 1e6 - wallOriginNs;

function start(previous) {
  unplug();
  chip = new Chip(rp2040js, rom, flash, previous);
  chip.usb.onSerialData = (bytes) => output.push(Buffer.from(bytes));
  radio?.attach(chip);
  wallOriginNs += wallNs();
  boots++;
}

function unplug() {
  connection?.destroy();
  connection = null;
  input = Buffer.alloc(0);
}

function runSlice() {
  if (chip.halted === 'reset') start(chip);
  radio?.listen(!chip.halted);
  if (chip.halted) {
    unplug();
    setTimeout(runSlice, 10);
    return;
  }
  if (chip.usbUp) input = chip.receive(input);
  // Idle time passes at the wall clock's pace. Time lost to slow emulation is not made up,
  // or the board's timeouts would fire before a host could answer.
  wallOriginNs += Math.max(0, wallNs() - chip.clock.nanos - MAX_CATCH_UP_NS);
  const asleep = chip.run(STEPS_PER_SLICE, wallNs());
  if (output.length) connection?.write(Buffer.concat(output));
  output = [];
  if (asleep) setTimeout(runSlice, 1);
  else setImmediate(runSlice);
}

const server = net.createServer({ noDelay: true }, (socket) => {
  socket.on('error', () => {});
  if (chip.halted) {
    socket.destroy();
    return;
  }
  unplug();
  connection = socket;
  socket.on('data', (bytes) => (input = Buffer.concat([input, bytes])));
  socket.on('close', () => connection === socket && (connection = null));
});

const commands = {
  state() {},
  power_on: () => start(),
  power_off: () => (chip.halted = 'off'),
  cut_after: (...plan) => flash.cutAfter(...plan),
  in_range: (inRange) => radio.setInRange(inRange),
  load(file) {
    flash.bytes = fs.readFileSync(file);
    start();
  },
  save: (file) => fs.writeFileSync(file, flash.bytes),
  start_profile: (symbols) => (chip.profile = new Profile(chip.rp2040, symbols)),
  end_profile(file) {
    fs.writeFileSync(file, JSON.stringify(chip.profile.results()));
    chip.profile = null;
  },
};

function obey(line) {
  const [name, ...parameters] = JSON.parse(line);
  commands[name](...parameters);
  const { erases, pages, torn } = flash;
  const { cycles, halted } = chip;
  const seconds = chip.clock.nanos / 1e9;
  const { port } = server.address();
  const state = { port, boots, halted, cycles, seconds, erases, pages, torn };
  process.stdout.write(`${JSON.stringify(state)}\n`);
}

console.log = console.error; // rp2040js logs there, and stdout is for answers
console.warn = () => {}; // it warns of every access to the second core, which it lacks
server.listen(0, '127.0.0.1', () => {
  start();
  runSlice();
  readline.createInterface(process.stdin).on('line', obey).on('close', process.exit);
});
