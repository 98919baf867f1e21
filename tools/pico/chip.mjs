// One power-on period of an RP2040: rp2040js, plus what it lacks (flash writes, randomness).

import { share, sprint } from './sprint.mjs';

const ROM_END = 0x4000;
const ROM_TABLE_POINTER = 0x14;
const FLASH_START = 0x10000000;
const WATCHDOG = 0x40058;
const RING_OSCILLATOR = 0x40060;
const RANDOM_BIT = 0x1c;
const IDLE_STEP_NS = 100_000;

/** The boot ROM starts a program only if its first 256 bytes end in their CRC-32/MPEG-2. */
function isBootable({ flash, flashView }) {
  let crc = -1;
  for (const byte of flash.subarray(0, 252)) {
    crc ^= byte << 24;
    for (let bit = 0; bit < 8; bit++) crc = (crc << 1) ^ (crc < 0 ? 0x04c11db7 : 0);
  }
  return crc === flashView.getInt32(252, true);
}

export class Chip {
  /** `previous` is the chip before a warm reset, whose watchdog registers live on. */
  constructor({ Simulator, USBCDC, ConsoleLogger, LogLevel }, rom, flash, previous) {
    const { rp2040, clock } = new Simulator();
    Object.assign(this, { rp2040, clock, flash, cycles: 0, usbUp: false, halted: null, profile: null });
    rp2040.logger = new ConsoleLogger(LogLevel.Error, false);
    rp2040.loadBootrom(new Uint32Array(new Uint8Array(rom).buffer));
    share(rp2040);
    flash.moveInto(rp2040.flash);
    rp2040.core.PC = FLASH_START;
    if (!isBootable(rp2040)) this.halted = 'bootsel';
    rp2040.onBreak = () => (this.halted = 'fault');

    this.watchdog = rp2040.peripherals[WATCHDOG];
    this.watchdog.onWatchdogTrigger = () => {
      this.watchdog.alarm.enable = false; // or it fires again in the same instant, for ever
      this.halted = 'reset';
    };
    if (previous) {
      this.watchdog.reason = previous.watchdog.reason;
      this.watchdog.scratchData.set(previous.watchdog.scratchData);
    }
    // os.urandom() samples this bit. Without it, every boot would draw the same boot id.
    rp2040.peripherals[RING_OSCILLATOR].readUint32 = (offset) =>
      offset === RANDOM_BIT ? Math.round(Math.random()) : 0xffffffff;

    this.usb = new USBCDC(rp2040.usbCtrl);
    this.usb.onDeviceConnected = () => (this.usbUp = true);
    this.romCalls = this.#replaceFlashRoutines(rom);
  }

  /** Map the address of each flash routine in the boot ROM to what runs in its place. */
  #replaceFlashRoutines(rom) {
    const nothing = () => 0;
    const routines = {
      IF: nothing, // connect_internal_flash
      EX: nothing, // flash_exit_xip
      FC: nothing, // flash_flush_cache
      CX: nothing, // flash_enter_cmd_xip
      UB: () => ((this.halted = 'bootsel'), 0), // reset_usb_boot
      RE: ([offset, count]) => this.flash.erase(offset, count),
      RP: ([offset, source, count]) => {
        const data = Uint8Array.from({ length: count }, (_, i) => this.rp2040.readUint8(source + i));
        return this.flash.program(offset, data);
      },
    };
    const calls = new Map();
    for (let at = rom.readUInt16LE(ROM_TABLE_POINTER); rom.readUInt16LE(at); at += 4) {
      const routine = routines[rom.toString('latin1', at, at + 2)];
      if (routine) calls.set(rom.readUInt16LE(at + 2) & ~1, routine);
    }
    return calls;
  }

  /** Hand the USB device as much of `bytes` as it has room for, and return the rest. */
  receive(bytes) {
    const { txFIFO } = this.usb;
    const count = Math.min(bytes.length, txFIFO.size - txFIFO.itemCount);
    // The last byte starts the transfer, so that the others travel in the same USB packet.
    for (let i = 0; i < count - 1; i++) txFIFO.push(bytes[i]);
    if (count) this.usb.sendSerialByte(bytes[count - 1]);
    return bytes.subarray(count);
  }

  /** Run about `steps` cycles. Return true if the core is asleep at time `idleUntilNs`. */
  run(steps, idleUntilNs) {
    const { clock, rp2040, profile } = this;
    const { core } = rp2040;
    const cycleNs = 1e9 / rp2040.clkSys;
    for (; steps > 0 && !this.halted; steps--) {
      const address = core.registers[15];
      if (core.waiting) {
        if (clock.nanos >= idleUntilNs) return true;
        clock.tick(Math.min(clock.nextAlarm ? clock.nanosToNextAlarm : Infinity, IDLE_STEP_NS));
        steps -= 50;
      } else if (address < ROM_END && this.romCalls.has(address)) {
        clock.tick(this.romCalls.get(address)(core.registers));
        core.PC = core.LR & ~1;
        if (this.flash.torn) this.halted = 'cut';
      } else {
        const quietNs = clock.nextAlarm ? clock.nanosToNextAlarm : Infinity;
        const budget = profile ? 1 : Math.min(steps, Math.ceil(quietNs / cycleNs));
        profile?.before(core.registers);
        const cycles = (!core.interruptsUpdated && sprint(core, budget)) || core.executeInstruction();
        profile?.after(address, cycles);
        steps -= cycles - 1;
        this.cycles += cycles;
        clock.tick(cycles * cycleNs);
      }
    }
    return false;
  }
}
