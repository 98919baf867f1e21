// Counts the cycles of each Python function, and where in the interpreter they are spent.

const SP = 13;
const PC = 15;

const newEntry = (name) => ({ name, calls: 0, longest: 0, bytes: 0, spent: new Map() });

export class Profile {
  /** `symbols` lists the firmware's [address, name] pairs in order. */
  constructor(rp2040, symbols) {
    Object.assign(this, { rp2040, symbols, cycles: 0 });
    this.addresses = Object.fromEntries(symbols.map(([address, name]) => [name, address]));
    this.functions = new Map(); // by the address of the bytecode
    this.outside = newEntry('(outside)');
    this.collector = newEntry('(garbage collector)');
    this.stack = [];
  }

  /** Be told of the instruction that is about to run. */
  before(registers) {
    const { stack } = this;
    const pc = registers[PC] & ~1;
    // A call has not ended while its first instructions have yet to move the stack pointer.
    while (stack.length && registers[SP] >= stack.at(-1).sp && (pc - stack.at(-1).pc) >>> 0 > 8) {
      const { entry, began } = stack.pop();
      entry.longest = Math.max(entry.longest, this.cycles - began);
    }
    const { fun_bc_call, gc_alloc, gc_collect } = this.addresses;
    if (pc === fun_bc_call || pc === gc_collect) {
      const entry = pc === gc_collect ? this.collector : this.#entryOf(registers[0]);
      entry.calls++;
      stack.push({ entry, pc, sp: registers[SP], began: this.cycles });
    } else if (pc === gc_alloc && stack.length) {
      stack.at(-1).entry.bytes += (registers[0] + 15) & ~15;
    }
  }

  after(address, cycles) {
    const { spent } = this.stack.at(-1)?.entry ?? this.outside;
    spent.set(address, (spent.get(address) ?? 0) + cycles);
    this.cycles += cycles;
  }

  /** Return each function's name, calls, longest call, bytes allocated, and own cycles by C function. */
  results() {
    const entries = [this.outside, this.collector, ...this.functions.values()];
    return entries.map(({ spent, ...rest }) => {
      const parts = {};
      for (const [address, cycles] of spent) {
        const name = this.symbols.findLast(([start]) => start <= address)?.[1] ?? '(boot ROM)';
        parts[name] = (parts[name] ?? 0) + cycles;
      }
      return { ...rest, parts };
    });
  }

  #entryOf(fun) {
    const word = (address) => this.rp2040.readUint32(address);
    let at = word(fun + 12);
    if (!this.functions.has(at)) {
      const entry = newEntry();
      this.functions.set(at, entry);
      // The bytecode starts with three numbers of 7 bits a byte. The last names it (py/bc.h).
      let name = 0;
      for (let numbers = 0; numbers < 3; at++) {
        const byte = this.rp2040.readUint8(at);
        if (numbers === 2) name = (name << 7) | (byte & 0x7f);
        if (byte < 0x80) numbers++;
      }
      const names = word(word(fun + 4) + 8);
      const text = (index) => this.#text(this.rp2040.readUint16(names + 2 * index));
      entry.name = `${text(0)}:${text(name)}`;
    }
    return this.functions.get(word(fun + 12));
  }

  /** Return an interned string, from the chain of pools (py/qstr.h). */
  #text(number) {
    const word = (address) => this.rp2040.readUint32(address);
    const isPool = (pool, depth = 0) =>
      pool === this.addresses.mp_qstr_const_pool ||
      (depth < 32 && /^[12]0[01].{4}[048c]$/.test(pool.toString(16)) && isPool(word(pool), depth + 1));
    let pool = this.addresses.mp_state_ctx;
    while (!isPool(word(pool))) pool += 4;
    const first = () => word(pool + 4) & 0x7fffffff;
    do pool = word(pool);
    while (number < first());
    let text = '';
    for (let at = word(pool + 24 + 4 * (number - first())); this.rp2040.readUint8(at); at++) {
      text += String.fromCharCode(this.rp2040.readUint8(at));
    }
    return text;
  }
}
