/* Which words of a kernel's parameters does its machine code use as addresses?
 *
 * Parameters are copied from the stack with their padding and unused slots, so old pointers show
 * through. It is not enough that the code loads a word: a loop over up to 25 strides loads them
 * all. A word counts only if both of its halves reach the address of an access to global memory,
 * through nothing but moves, selections and additions. A stride or a size is multiplied first.
 *
 * One pass follows each 4-byte half through the registers. Where in doubt it forgets, since a
 * pointer that is missed costs a check, and one that is made up fails a correct program.
 *
 * Instructions from sm_70 to sm_90 take 128 bits. NVIDIA does not document their fields; nvdisasm
 * shows them. */
#include "bench/simgpu/driver/kernels.h"

enum {
    MOV = 0x002,
    SEL = 0x007,
    IADD3 = 0x010,
    LEA = 0x011,
    LOP3 = 0x012,
    IMAD = 0x024,
    IMAD_WIDE = 0x025,
    VIADD = 0x036,
    UNIFORM = 0x080, /* added to one of the above, for the uniform registers */
    ULDC = 0x0B9,
    R2UR_90 = 0x0CA,
    CALL = 0x144,
    BRA = 0x147,
    BRX = 0x149,
    EXIT = 0x14D,
    RET = 0x150,
    LD = 0x180,
    LDG = 0x181,
    LDC = 0x182,
    LDL = 0x183,
    LDS = 0x184,
    ST = 0x185,
    STG = 0x186,
    STL = 0x187,
    STS = 0x188,
    ATOM = 0x18A,
    ATOM_CAS = 0x18B,
    RED = 0x18E,
    REDG = 0x1A6,
    ATOMG = 0x1A8,
    ATOMG_CAS = 0x1A9,
    LDGSTS = 0x1AE,
    R2UR = 0x1C2,
    S2UR = 0x1C3,
};

/* Registers and uniform registers share one numbering. The last of each reads as zero. */
enum { RZ = 255, UR = 256, URZ = UR + 63, REGISTERS, ALWAYS = 7, NEGATED = 8 };
enum { INSTRUCTION_BYTES = 16, STACK_WORDS = 2048 };
enum { AS_LOW_HALF = 1, AS_HIGH_HALF = 2, AS_SEED = 4 };

/* Philox adds this to the high half of its seed, which shares a union with a pointer to a seed. */
#define PHILOX_KEY_STEP 0xBB67AE85U

/* A set of halves. 0 is empty, the next are the halves themselves, and the rest are unions. */
typedef uint32_t origin;

typedef struct {
    origin left, right;
    uint8_t uses;
} origin_node;

typedef struct {
    origin origins[REGISTERS];
    uint8_t guards[REGISTERS]; /* the predicate of the last write */
} registers;

typedef struct {
    uint64_t low, high;
} instruction;

typedef struct {
    sim_code code;
    size_t halves;
    bool seeks_seeds; /* and so keeps every value that a register may hold */
    origin_node *nodes;
    size_t node_count, node_capacity;
    registers now;
    origin stack[STACK_WORDS];
    instruction at;
} tracer;

static unsigned field(const tracer *trace, unsigned first, unsigned width) {
    uint64_t word = first < 64 ? trace->at.low >> first : trace->at.high >> (first - 64);
    return (unsigned)(word & ((1ULL << width) - 1));
}

static origin unite(tracer *trace, origin left, origin right) {
    if (!left || !right || left == right)
        return left ? left : right;
    if (trace->node_count == trace->node_capacity) {
        trace->node_capacity *= 2;
        trace->nodes = sim_resize(trace->nodes, trace->node_capacity * sizeof *trace->nodes);
    }
    trace->nodes[trace->node_count] = (origin_node){left, right, 0};
    return (origin)trace->node_count++;
}

/* The register that a field names, or the one so many after it. */
static unsigned register_at(const tracer *trace, unsigned first, bool uniform, unsigned after) {
    unsigned number = uniform ? UR + field(trace, first, 6) : field(trace, first, 8);
    return (unsigned)pw_min(number + after, uniform ? URZ : RZ);
}

static origin read_register(const tracer *trace, unsigned first, bool uniform, unsigned after) {
    return trace->now.origins[register_at(trace, first, uniform, after)];
}

static origin read_constant(const tracer *trace, unsigned after) {
    size_t offset = field(trace, 38, 16) + 4 * (size_t)after;
    if (field(trace, 54, 5) || offset < trace->code.base || offset % 4)
        return 0;
    size_t half = (offset - trace->code.base) / 4;
    return half < trace->halves ? (origin)half + 1 : 0;
}

/* A predicated write replaces the old value too, unless it is the other arm of the last write. */
static void write_result(tracer *trace, bool uniform, unsigned after, origin value) {
    unsigned target = register_at(trace, 16, uniform, after), guard = field(trace, 12, 4);
    if (target == RZ || target == URZ)
        return;
    if (trace->seeks_seeds ? guard != ALWAYS
                           : guard == (trace->now.guards[target] ^ (unsigned)NEGATED))
        value = unite(trace, value, trace->now.origins[target]);
    trace->now.origins[target] = value;
    trace->now.guards[target] = (uint8_t)guard;
}

/* Of the second and third operands, one is a register in bits 64 to 71. The form says which, and
 * what the other is. */
enum { FORM_REGISTER = 1, FORM_IMMEDIATE = 4, FORM_CONSTANT = 5, FORM_UNIFORM = 6 };

static origin read_operand(const tracer *trace, bool third, bool uniform, unsigned after) {
    static const unsigned kinds[8] = {0,
                                      FORM_REGISTER,
                                      FORM_IMMEDIATE,
                                      FORM_CONSTANT,
                                      FORM_IMMEDIATE,
                                      FORM_CONSTANT,
                                      FORM_UNIFORM,
                                      FORM_UNIFORM};
    unsigned form = field(trace, 9, 3), kind = kinds[form];
    bool swapped = form == 2 || form == 3 || form == 7;
    if (third != swapped)
        return read_register(trace, 64, uniform, after);
    if (kind == FORM_CONSTANT)
        return read_constant(trace, after);
    if (kind == FORM_REGISTER || kind == FORM_UNIFORM)
        return read_register(trace, 32, uniform || kind == FORM_UNIFORM, after);
    return 0;
}

static bool has_immediate(const tracer *trace, uint32_t value) {
    return field(trace, 9, 3) == FORM_IMMEDIATE && field(trace, 32, 32) == value;
}

/* Returns false for an instruction that passes no address on. */
static bool follow_arithmetic(tracer *trace, unsigned operation, bool uniform) {
    origin a = read_register(trace, 24, uniform, 0), b = read_operand(trace, false, uniform, 0),
           c = read_operand(trace, true, uniform, 0), result = 0;
    if (has_immediate(trace, PHILOX_KEY_STEP))
        trace->nodes[a].uses |= AS_SEED;
    switch (operation) {
    case MOV:
    case LEA: /* shifts its other operands */ result = b; break;
    case SEL:
    case VIADD: result = unite(trace, a, b); break;
    case IADD3: result = unite(trace, unite(trace, a, b), c); break;
    case LOP3: /* a mask that aligns */
        result = field(trace, 9, 3) == FORM_IMMEDIATE && field(trace, 44, 20) == 0xFFFFF ? a : 0;
        break;
    case IMAD: result = unite(trace, has_immediate(trace, 1) ? a : 0, c); break;
    case IMAD_WIDE:
        write_result(trace, uniform, 1, read_operand(trace, true, uniform, 1));
        result = c;
        break;
    default: return false;
    }
    write_result(trace, uniform, 0, result);
    return true;
}

static void note_address(tracer *trace, unsigned first, bool uniform) {
    trace->nodes[read_register(trace, first, uniform, 0)].uses |= AS_LOW_HALF;
    trace->nodes[read_register(trace, first, uniform, 1)].uses |= AS_HIGH_HALF;
}

/* An address is a pair of registers, a pair of uniform ones, or the sum of both kinds. */
static void note_access(tracer *trace, unsigned uniform_field, unsigned wide_bit) {
    bool has_uniform = field(trace, 91, 1);
    if (!has_uniform || field(trace, wide_bit, 1))
        note_address(trace, 24, false);
    if (has_uniform)
        note_address(trace, uniform_field, true);
}

static unsigned words_accessed(const tracer *trace) {
    unsigned size = field(trace, 73, 3);
    return size == 6 ? 4 : size == 5 ? 2 : 1;
}

/* The compiler spills registers, and copies structs, to fixed offsets from R1. */
static origin *stack_slot(tracer *trace, unsigned after) {
    size_t slot = field(trace, 40, 24) / 4 + after;
    bool is_word = field(trace, 73, 3) >= 4;
    return field(trace, 24, 8) == 1 && is_word && slot < STACK_WORDS ? &trace->stack[slot] : NULL;
}

static void follow_load(tracer *trace, unsigned operation) {
    bool is_known =
        operation == ULDC ||
        (operation == LDC && (field(trace, 24, 8) == RZ || trace->code.has_clean_slots));
    bool is_word = field(trace, 73, 3) >= 4;
    for (unsigned i = 0; i < words_accessed(trace); i++) {
        const origin *slot = operation == LDL ? stack_slot(trace, i) : NULL;
        origin value = slot ? *slot : is_known && is_word ? read_constant(trace, i) : 0;
        write_result(trace, operation == ULDC, i, value);
    }
}

/* Comparisons and control flow leave the field of the result at 0, and write no register. */
static bool writes_register(unsigned operation) {
    enum { FSETP = 0x00B, ISETP = 0x00C, PLOP3 = 0x01C, DSETP = 0x02A, HSETP2 = 0x034 };
    unsigned plain = operation < 0x100 ? operation & ~(unsigned)UNIFORM : operation;
    bool is_control = operation >= 0x118 && operation < 0x160 && operation != 0x119;
    return !is_control && plain != FSETP && plain != ISETP && plain != PLOP3 && plain != DSETP &&
           plain != HSETP2 && operation != STS;
}

static void follow(tracer *trace, unsigned operation) {
    bool uniform = operation >= UNIFORM && operation < 0x100;
    switch (operation) {
    case LD:
    case LDG:
        note_access(trace, 32, 90);
        follow_load(trace, operation);
        break;
    case ULDC:
    case LDC:
    case LDL:
    case LDS: follow_load(trace, operation); break;
    case ST:
    case STG: note_access(trace, 64, 90); break;
    case RED:
    case REDG:
    case LDGSTS: note_access(trace, 64, field(trace, 70, 1) ? 70 : 90); break;
    case ATOM:
    case ATOM_CAS:
    case ATOMG:
    case ATOMG_CAS:
        note_access(trace, 64, 70);
        write_result(trace, false, 0, 0);
        break;
    case STL:
        for (unsigned i = 0; i < words_accessed(trace); i++)
            if (stack_slot(trace, i))
                *stack_slot(trace, i) = read_register(trace, 32, false, i);
        break;
    case R2UR:
    case R2UR_90: write_result(trace, true, 0, read_register(trace, 24, false, 0)); break;
    default:
        if (!follow_arithmetic(trace, uniform ? operation - UNIFORM : operation, uniform) &&
            writes_register(operation))
            write_result(trace, uniform || operation == S2UR, 0, 0);
    }
}

static void merge(tracer *trace, registers *into, const registers *from) {
    for (size_t i = 0; i < REGISTERS; i++)
        into->origins[i] = unite(trace, into->origins[i], from->origins[i]);
}

static void send_to(tracer *trace, registers **arrivals) {
    if (!*arrivals)
        *arrivals = sim_zeroed(sizeof **arrivals);
    merge(trace, *arrivals, &trace->now);
}

/* How many instructions a branch skips, or SIZE_MAX if it goes back. */
static size_t skipped_by(const tracer *trace) {
    size_t words = field(trace, 34, 30);
    if (field(trace, 81, 1))
        return SIZE_MAX;
    return (trace->code.architecture >= 90 ? words << 8 | field(trace, 16, 8) : words) / 4;
}

static bool falls_through(const tracer *trace, unsigned operation) {
    bool leaves = operation == BRA || operation == BRX || operation == EXIT || operation == RET;
    return !leaves || field(trace, 12, 4) != ALWAYS || field(trace, 87, 4) != ALWAYS ||
           (operation == BRA && field(trace, 32, 2));
}

/* Branches back are left out: a loop's first round already uses its pointers. */
static void walk(tracer *trace) {
    sim_bytes code = trace->code.instructions;
    size_t count = code.size / INSTRUCTION_BYTES;
    registers **arrivals = (registers **)sim_zeroed((count + 1) * sizeof(registers *));
    registers at_switch = {0};
    bool is_reached = true;
    for (size_t i = 0; i < count; i++) {
        /* Code that no branch names is a case of the last switch. */
        if (!is_reached)
            trace->now = arrivals[i] ? *arrivals[i] : at_switch;
        else if (arrivals[i])
            merge(trace, &trace->now, arrivals[i]);
        free(arrivals[i]);
        memcpy(&trace->at, code.start + i * INSTRUCTION_BYTES, INSTRUCTION_BYTES);
        unsigned operation = field(trace, 0, 9);
        if ((operation == BRA || operation == CALL) && skipped_by(trace) < count - i - 1)
            send_to(trace, &arrivals[i + 1 + skipped_by(trace)]);
        if (operation == BRX)
            at_switch = trace->now;
        follow(trace, operation);
        is_reached = falls_through(trace, operation);
    }
    free((void *)arrivals);
}

/* Returns a node for each half, from 1 on, with its uses. The caller frees them. */
static origin_node *find_uses(sim_code code, bool seeks_seeds) {
    tracer *trace = sim_zeroed(sizeof *trace);
    trace->code = code;
    trace->seeks_seeds = seeks_seeds;
    trace->halves = code.size / 4;
    trace->node_count = trace->node_capacity = trace->halves + 1;
    trace->nodes = sim_zeroed(trace->node_capacity * sizeof *trace->nodes);
    walk(trace);

    /* A union is newer than its parts. */
    origin_node *nodes = trace->nodes;
    for (size_t i = trace->node_count - 1; i > trace->halves; i--) {
        nodes[nodes[i].left].uses |= nodes[i].uses;
        nodes[nodes[i].right].uses |= nodes[i].uses;
    }
    free(trace);
    return nodes;
}

void sim_trace_addresses(sim_code code, bool *is_pointer) {
    const uint32_t step = PHILOX_KEY_STEP;
    bool has_seed = memmem(code.instructions.start, code.instructions.size, &step, sizeof step);
    origin_node *uses = find_uses(code, false), *seeds = has_seed ? find_uses(code, true) : NULL;
    for (size_t word = 0; word < code.size / 8; word++) {
        size_t low = 2 * word + 1, high = low + 1;
        is_pointer[word] = uses[low].uses & AS_LOW_HALF && uses[high].uses & AS_HIGH_HALF &&
                           !(seeds && seeds[high].uses & AS_SEED);
    }
    free(uses);
    free(seeds);
}
