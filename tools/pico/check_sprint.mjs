// Runs every opcode in sprint.mjs and in rp2040js, from the same random states, and compares.
//
//     node check_sprint.mjs FOLDER_WITH_RP2040JS

import assert from 'node:assert';
import { createRequire } from 'node:module';
import path from 'node:path';

import { share, sprint } from './sprint.mjs';

const RAM_START = 0x20000000;
const USED_BYTES = 2048;
const TRIES = 12;

const { RP2040 } = createRequire(path.join(process.argv[2], 'index.js'))('rp2040js');
const [ours, theirs] = [new RP2040(), new RP2040()];
share(ours);
ours.flash.fill(0xff);

let seed = 1;
const random = () => (seed = (Math.imul(seed, 1664525) + 1013904223) >>> 0);
const pick = (...choices) => choices[(random() >>> 16) % choices.length];
const address = () => RAM_START + 64 + 4 * (random() >>> 25);
const value = () => pick(random(), random() >>> 26, address(), 0, -1, 1 << 31, 2 ** 31 - 1);
const memory = Uint8Array.from({ length: USED_BYTES }, () => random() >>> 24);
const used = ({ sram }) => Buffer.from(sram.buffer, sram.byteOffset, USED_BYTES);
const state = ({ core }, cycles) => [...core.registers, core.APSR, cycles].join();

let compared = 0;
for (let opcode = 0; opcode < 0x10000; opcode++) {
  for (let i = 0; i < TRIES; i++) {
    const registers = Uint32Array.from({ length: 16 }, value);
    registers[13] = address();
    registers[15] = address() + pick(0, 2);
    const [flags, second] = [random(), random() >>> 16];
    for (const chip of [ours, theirs]) {
      chip.sram.set(memory);
      chip.writeUint16(registers[15], opcode);
      chip.writeUint16(registers[15] + 2, second);
      chip.core.registers.set(registers);
      chip.core.APSR = flags;
    }
    const cycles = sprint(ours.core, 1);
    const expected = cycles && theirs.core.executeInstruction();
    assert.equal(state(ours, cycles), state(theirs, expected), `opcode ${opcode.toString(16)}`);
    assert(used(ours).equals(used(theirs)), `memory after opcode ${opcode.toString(16)}`);
    compared += cycles > 0;
  }
}
console.log(compared);
