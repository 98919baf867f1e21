// What driver/cyw43.c talks to in place of a radio. It passes Ethernet frames to and from a tap.
//
// Frames are delayed in the board's time, since with no delay lwIP would hardly hold any memory.
// Each is also written to a pcap file, stamped with the time at which the board had it.

import fs from 'node:fs';

const PERIPHERAL = 0x40070;
const [ASSOCIATE, LINK, LENGTH, RECEIVE_INTO, SEND_FROM] = [0, 4, 8, 12, 16];
const [NO_NETWORK, DOWN, JOINING, UP] = [-2, 0, 1, 3];
const WAKE_PIN = 24;
const RAM_START = 0x20000000;
const JOIN_NS = 1e9;
const DELAY_NS = 5e6; // each way
const PCAP_HEADER = Uint32Array.of(0xa1b2c3d4, 0x40002, 0, 0, 0xffff, 1);

export class Radio {
  #inRange = true;
  #scratch = Buffer.alloc(2048);

  constructor(tap, captureFile) {
    this.tap = tap;
    this.capture = fs.openSync(captureFile, 'w');
    fs.writeSync(this.capture, PCAP_HEADER);
  }

  /** Become part of a chip that has just started. */
  attach({ rp2040, clock }) {
    Object.assign(this, { rp2040, clock, link: DOWN, changed: false, received: [] });
    this.joining = clock.createAlarm(() => this.#setLink(this.#inRange ? UP : NO_NETWORK));
    rp2040.peripherals[PERIPHERAL] = this;
  }

  setInRange(inRange) {
    this.#inRange = inRange;
    if (!inRange && this.link === UP) this.#setLink(DOWN);
  }

  /** Take the frames that the network has sent. A board that is off misses them. */
  listen(isOn) {
    for (let count; (count = this.#readTap()); ) {
      const frame = Buffer.from(this.#scratch.subarray(0, count));
      if (!isOn) continue;
      this.#carry(() => {
        this.#record(frame);
        this.received.push(frame);
        this.#signal();
      });
    }
  }

  readUint32(offset) {
    if (offset === LINK) return this.link >>> 0;
    return offset === LENGTH ? (this.received[0]?.length ?? 0) : 0;
  }

  writeUint32Atomic(offset, value) {
    const { sram } = this.rp2040;
    const at = value - RAM_START;
    if (offset === ASSOCIATE) {
      this.#setLink(value ? JOINING : DOWN);
      if (value) this.joining.schedule(JOIN_NS);
      else this.joining.cancel();
    } else if (offset === LENGTH) {
      this.sendBytes = value;
    } else if (offset === SEND_FROM) {
      const frame = sram.slice(at, at + this.sendBytes);
      this.#record(frame);
      this.#carry(() => fs.writeSync(this.tap, frame));
    } else if (offset === RECEIVE_INTO) {
      if (value) sram.set(this.received.shift(), at);
      else this.changed = false;
      this.#signal();
    }
  }

  #readTap() {
    try {
      return fs.readSync(this.tap, this.#scratch);
    } catch (error) {
      if (error.code === 'EAGAIN') return 0;
      throw error;
    }
  }

  #carry(deliver) {
    // The clock rings alarms of one instant in reverse, so no two may share one.
    this.sequence = this.carriedAt === this.clock.nanos ? this.sequence + 1 : 0;
    this.carriedAt = this.clock.nanos;
    const alarm = this.clock.createAlarm(() => this.link === UP && deliver());
    alarm.schedule(DELAY_NS + this.sequence / 100);
  }

  #setLink(link) {
    Object.assign(this, { link, changed: true });
    this.#signal();
  }

  #signal() {
    this.rp2040.gpio[WAKE_PIN].setInputValue(this.changed || this.received.length > 0);
  }

  #record(frame) {
    const { micros } = this.clock;
    const header = Uint32Array.of(micros / 1e6, micros % 1e6, frame.length, frame.length);
    fs.writevSync(this.capture, [header, frame]);
  }
}
