// Runs the commonest Thumb instructions several times faster than rp2040js, in as many cycles.
//
// It stops short of anything else, such as a rare instruction, a peripheral or the return from an
// interrupt, and leaves that to rp2040js. check_sprint.mjs compares the two on every opcode.

const FLASH_START = 0x10000000;
const FLASH_BYTES = 2 << 20;
const RAM_START = 0x20000000;
const RAM_BYTES = 264 << 10;
const SP = 13;
const LR = 14;
const PC = 15;

// Flash and then RAM, in one buffer that all of this process's chips use in turn.
const bytes = new Uint8Array(FLASH_BYTES + RAM_BYTES);
const halves = new Uint16Array(bytes.buffer);
const words = new Int32Array(bytes.buffer);
const r = new Int32Array(16);

/** Make a new rp2040js chip keep its memory and registers where sprint() works on them. */
export function share(rp2040) {
  rp2040.flash = bytes.subarray(0, FLASH_BYTES);
  rp2040.flashView = new DataView(bytes.buffer, 0, FLASH_BYTES);
  rp2040.sram = bytes.subarray(FLASH_BYTES).fill(0);
  rp2040.sramView = new DataView(bytes.buffer, FLASH_BYTES);
  r.set(rp2040.core.registers);
  rp2040.core.registers = new Uint32Array(r.buffer);
}

/** Return where an address is in `bytes`, or -1. */
function locate(address) {
  if ((address - RAM_START) >>> 0 < RAM_BYTES) return (address - RAM_START + FLASH_BYTES) | 0;
  return (address - FLASH_START) >>> 0 < FLASH_BYTES ? (address - FLASH_START) | 0 : -1;
}

// The loads and stores, in the order of their encoding with two registers.
const [STR, STRH, STRB, LDRSB, LDR, LDRH, LDRB, LDRSH] = [0, 1, 2, 3, 4, 5, 6, 7];
const MISALIGNED = Uint8Array.of(3, 1, 0, 0, 3, 1, 0, 1);

function transfer(kind, register, address) {
  const at = locate(address);
  if (at < 0 || at & MISALIGNED[kind]) return false;
  if (kind === LDR) r[register] = words[at >> 2];
  else if (kind === STR) words[at >> 2] = r[register];
  else if (kind === LDRB) r[register] = bytes[at];
  else if (kind === STRB) bytes[at] = r[register];
  else if (kind === LDRH) r[register] = halves[at >> 1];
  else if (kind === STRH) halves[at >> 1] = r[register];
  else if (kind === LDRSB) r[register] = (bytes[at] << 24) >> 24;
  else if (kind === LDRSH) r[register] = (halves[at >> 1] << 16) >> 16;
  return true;
}

/** Run until `budget` cycles have passed, or rp2040js is needed. Return the cycles taken. */
export function sprint(core, budget) {
  if (core.N && core.Z) return 0; // No result is both, and the two flags are kept as one.
  let result = core.N ? -1 : core.Z ? 0 : 1;
  let { C: carry, V: overflow } = core;
  let pc = r[PC] & ~1;
  let cycles = 0;
  run: while (cycles < budget) {
    const code = locate(pc);
    if (code < 0) break;
    const op = halves[code >> 1];
    const d = op & 7; // the fields, named as in Arm's manual
    const n = (op >> 3) & 7;
    const t = (op >> 8) & 7;
    const imm5 = (op >> 6) & 31;
    const imm8 = op & 255;
    // An addition sets these. So does a subtraction, which adds the complement and 1.
    let left = 0;
    let right = 0;
    let carryIn = -1;
    let target = -1;
    switch (op >> 11) {
      case 0: // LSLS
        if (imm5) carry = r[n] << (imm5 - 1) < 0;
        r[d] = result = r[n] << imm5;
        break;
      case 1: // LSRS
      case 2: // ASRS
        if (!imm5) break run;
        carry = ((r[n] >> (imm5 - 1)) & 1) === 1;
        r[d] = result = op & 0x800 ? (r[n] >>> imm5) | 0 : r[n] >> imm5;
        break;
      case 3: // ADDS or SUBS, of a register or 3 bits
        (target = d), (left = r[n]), (carryIn = (op >> 9) & 1);
        right = (op & 0x400 ? imm5 & 7 : r[imm5 & 7]) ^ -carryIn;
        break;
      case 4: // MOVS
        r[t] = result = imm8;
        break;
      case 5: // CMP
        (left = r[t]), (right = ~imm8), (carryIn = 1);
        break;
      case 6: // ADDS
      case 7: // SUBS
        (target = t), (left = r[t]), (carryIn = (op >> 11) & 1), (right = imm8 ^ -carryIn);
        break;
      case 8:
        if (op & 0x400) {
          const high = d | ((op >> 4) & 8);
          const m = (op >> 3) & 15;
          if (m === PC) break run;
          if (t === 7 || (t === 6 && high === PC)) {
            // BX, BLX or MOV to PC
            if (r[m] < 0 || (t === 7 && (d || m === LR) && op !== 0x4770)) break run;
            if (t === 7 && op & 0x80) r[LR] = pc + 3;
            (pc = (r[m] & ~1) - 2), cycles++;
          } else if (high === PC || high === SP) break run;
          else if (t === 4) r[high] += r[m]; // ADD
          else if (t === 6) r[high] = r[m]; // MOV
          else (left = r[high]), (right = ~r[m]), (carryIn = 1); // CMP
        } else if (imm5 === 10) (left = r[d]), (right = ~r[n]), (carryIn = 1); // CMP
        else if (imm5 === 0) r[d] = result = r[d] & r[n]; // ANDS
        else if (imm5 === 8) result = r[d] & r[n]; // TST
        else if (imm5 === 12) r[d] = result = r[d] | r[n]; // ORRS
        else if (imm5 === 1) r[d] = result = r[d] ^ r[n]; // EORS
        else if (imm5 === 14) r[d] = result = r[d] & ~r[n]; // BICS
        else if (imm5 === 15) r[d] = result = ~r[n]; // MVNS
        else if (imm5 === 13) r[d] = result = Math.imul(r[d], r[n]); // MULS
        else if (imm5 === 9) (target = d), (right = ~r[n]), (carryIn = 1); // NEGS
        else if (imm5 === 5 || imm5 === 6) {
          // ADCS or SBCS
          (target = d), (left = r[d]), (right = imm5 === 5 ? r[n] : ~r[n]), (carryIn = +carry);
        } else if (imm5 <= 4 && r[n] >>> 0 < 32) {
          // LSLS, LSRS or ASRS, by a register
          const by = r[n];
          if (by) carry = imm5 === 2 ? r[d] << (by - 1) < 0 : ((r[d] >> (by - 1)) & 1) === 1;
          r[d] = result = imm5 === 2 ? r[d] << by : imm5 === 3 ? (r[d] >>> by) | 0 : r[d] >> by;
        } else break run;
        break;
      case 9:
        if (!transfer(LDR, t, ((pc + 4) & ~3) + 4 * imm8)) break run;
        cycles++;
        break;
      case 10:
      case 11:
        if (!transfer((op >> 9) & 7, d, (r[n] + r[imm5 & 7]) | 0)) break run;
        cycles++;
        break;
      case 12:
      case 13:
        if (!transfer(op & 0x800 ? LDR : STR, d, (r[n] + 4 * imm5) | 0)) break run;
        cycles++;
        break;
      case 14:
      case 15:
        if (!transfer(op & 0x800 ? LDRB : STRB, d, (r[n] + imm5) | 0)) break run;
        cycles++;
        break;
      case 16:
      case 17:
        if (!transfer(op & 0x800 ? LDRH : STRH, d, (r[n] + 2 * imm5) | 0)) break run;
        cycles++;
        break;
      case 18:
      case 19:
        if (!transfer(op & 0x800 ? LDR : STR, t, (r[SP] + 4 * imm8) | 0)) break run;
        cycles++;
        break;
      case 21: // ADD to SP, into a register
        r[t] = r[SP] + 4 * imm8;
        break;
      case 22:
      case 23:
        if (op >> 8 === 0xb0) r[SP] += op & 0x80 ? -4 * (op & 127) : 4 * (op & 127);
        else if (op >> 8 === 0xb2) {
          // SXTH, SXTB, UXTH or UXTB
          const by = op & 0x40 ? 24 : 16;
          r[d] = op & 0x80 ? (r[n] << by) >>> by : (r[n] << by) >> by;
        } else if (t >> 1 === 2) {
          // PUSH or POP
          let count = 0;
          for (let list = imm8; list; list &= list - 1) count++;
          const size = 4 * (count + (t & 1));
          const pops = op & 0x800;
          const bottom = pops ? r[SP] : (r[SP] - size) | 0;
          let at = locate(bottom) >> 2;
          if (at < 0 || locate((bottom + size) | 0) < 0) break run;
          if (pops && t & 1 && words[at + count] < 0) break run;
          for (let list = imm8, i = 0; list; list >>= 1, i++) {
            if (list & 1 && pops) r[i] = words[at++];
            else if (list & 1) words[at++] = r[i];
          }
          if (t & 1 && pops) (pc = (words[at] & ~1) - 2), (cycles += 2);
          else if (t & 1) words[at] = r[LR];
          r[SP] = pops ? bottom + size : bottom;
          cycles += count;
        } else break run;
        break;
      case 26:
      case 27: {
        // B, on a condition
        const test = (op >> 9) & 7;
        let holds;
        if (test === 0) holds = result === 0;
        else if (test === 1) holds = carry;
        else if (test === 2) holds = result < 0;
        else if (test === 4) holds = carry && result !== 0;
        else if (test === 5) holds = result < 0 === overflow;
        else if (test === 6) holds = result < 0 === overflow && result !== 0;
        else break run;
        if (holds === !(t & 1)) (pc += ((op << 24) >> 23) + 2), cycles++;
        break;
      }
      case 28: // B
        (pc += ((op << 21) >> 20) + 2), cycles++;
        break;
      case 30: {
        // BL, to within 4 MiB
        const second = halves[(code >> 1) + 1];
        if (second >> 11 !== 31) break run;
        r[LR] = pc + 5;
        (pc += ((op << 21) >> 9) + ((second & 0x7ff) << 1) + 2), (cycles += 2);
        break;
      }
      default:
        break run;
    }
    if (carryIn >= 0) {
      result = (left + right + carryIn) | 0;
      carry = ((left & right) | ((left | right) & ~result)) < 0;
      overflow = ((left ^ result) & (right ^ result)) < 0;
      if (target >= 0) r[target] = result;
    }
    pc = (pc + 2) | 0;
    cycles++;
  }
  r[PC] = pc;
  (core.N = result < 0), (core.Z = result === 0), (core.C = carry), (core.V = overflow);
  return cycles;
}
