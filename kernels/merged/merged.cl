// Several launches as one. Each of their kernels is a function here, which takes the ids of a work-item.
// The sources were written to stand alone, so each has its names to itself.
#define get_global_id(axis) global_id_##axis
{% for function in functions %}
  {% for name in function.declared %}
#define {{ name }} {{ name }}_of_{{ function.name }}
  {% endfor %}
{{ function.source }}
  {% for name in function.declared + function.macros %}
#undef {{ name }}
  {% endfor %}
{% endfor %}
#undef get_global_id

// A driver that goes through SPIR-V may lack Clang's builtins.
#if (defined(__SPIR__) || defined(__SPIRV__)) && !defined(__INTEL_LLVM_COMPILER)
#define FENCE mem_fence(CLK_GLOBAL_MEM_FENCE)
#else
#define FENCE __atomic_thread_fence(__ATOMIC_ACQ_REL)
#endif
#define REPEAT(type, i, count) _Pragma("nounroll") for (type i = 0; i < (count); i++)

{% if workers > 1 %}
#if defined(__x86_64__) || defined(__INTEL_LLVM_COMPILER)
void spin_pause(void) __asm__("llvm.x86.sse2.pause");
#else
#define spin_pause() REPEAT(int, i, 32) (void)*FINISHED_ITEMS
#endif

// The workers go through the steps together. Each takes its own share of a step's items first, so that a core meets
// the same data in each run, and then helps with the others' shares. A worker waits only for items that another has
// begun. So it does no harm if the driver starts one late, or runs them one after another.
//
// A worker that waits too long gives up, since it may be keeping the one that it waits for from a core. Whoever
// finishes a step's last item does not wait, so one worker always goes on.
#define WORKERS {{ workers }}
#define MOST_ITEMS {{ most_items }}u  // that the counters can number
#define COUNTER(number) (counters + (number) * {{ counter_stride }})
#define NEXT_OF_SHARE(share) COUNTER(share)  // items are numbered through all steps, so this never has to go back
#define FINISHED_ITEMS COUNTER(WORKERS)
#define FINISHED_WORKERS COUNTER(WORKERS + 1)

typedef struct { uint number, first_item, emptied_shares, taken_items, finished_last_step, most_pauses; } Worker;

// Returns an item of the present step, or -1 once all of them are finished or the worker has given up.
static __attribute__((noinline)) int next_item(Worker* worker, volatile __global uint* counters, const ulong items) {
  if (!worker->most_pauses) return -1;
  if (worker->first_item + items >= MOST_ITEMS) {  // from here on, one worker does everything
    worker->first_item = MOST_ITEMS;
    if (worker->finished_last_step && worker->taken_items < items) return worker->taken_items++;
    worker->taken_items = 0;
    FENCE;
    return -1;
  }
  for (; worker->emptied_shares < WORKERS; worker->emptied_shares++) {
    const uint share = (worker->number + worker->emptied_shares) % WORKERS;
    const uint start = worker->first_item + (share * items + WORKERS - 1) / WORKERS;
    const uint end = worker->first_item + ((share + 1) * items + WORKERS - 1) / WORKERS;
    for (uint seen, item; start < end && (item = max(seen = *NEXT_OF_SHARE(share), start)) < end;)
      if (atomic_cmpxchg(NEXT_OF_SHARE(share), seen, item + 1) == seen) {
        worker->taken_items++;
        return item - worker->first_item;
      }
  }
  FENCE;
  worker->first_item += items;
  if (items)
    worker->finished_last_step =
        worker->taken_items && atomic_add(FINISHED_ITEMS, worker->taken_items) + worker->taken_items == worker->first_item;
  worker->emptied_shares = worker->taken_items = 0;
  for (uint pauses = 0; *FINISHED_ITEMS < worker->first_item; pauses++) {
    if (pauses == worker->most_pauses) {
      worker->most_pauses = 0;
      break;
    }
    spin_pause();
  }
  FENCE;
  return -1;
}
#define SHARED(items) _Pragma("nounroll") for (int item; (item = next_item(&worker, counters, items)) >= 0;)
{% endif %}

{% macro calls_of(block) %}
  {% if block.iterations %}
  REPEAT(int, iteration, {{ block.iterations }}) {
  {% endif %}
  {% for function, (x, y, z), arguments, condition in block.calls %}
    {% if condition %}
  if ({{ condition }})
    {% endif %}
    {% if block.is_shared %}
  SHARED({{ x }} * {{ y }} * {{ z }}) {{ function }}(item % {{ x }}, item / {{ x }} % {{ y }}, item / {{ x }} / {{ y }}, {{ arguments }});
    {% else %}
  REPEAT(int, z, {{ z }}) REPEAT(int, y, {{ y }}) REPEAT(int, x, {{ x }}) {{ function }}(x, y, z, {{ arguments }});
  FENCE;  // the next may use the same memory as another type
    {% endif %}
  {% endfor %}
  {% if block.iterations %}
  }
  {% endif %}
{% endmacro %}
__kernel __attribute__((vec_type_hint(float16))) void merged({{ parameters | join(", ") }}) {
  __global const int* integers = (__global const int*){{ integers }} + {{ integers }}_offset;
{% if addresses %}
  __global const ulong* addresses = (__global const ulong*){{ addresses }} + {{ addresses }}_offset;
#define BUFFER(number) (__global void*)(size_t)addresses[number]
{% endif %}
{% if workers > 1 %}
  volatile __global uint* counters = (volatile __global uint*){{ counters }} + {{ counters }}_offset;
  Worker worker = {.number = get_global_id(0), .finished_last_step = !get_global_id(0), .most_pauses = {{ most_pauses }}};
{% endif %}
{% for is_one_item, blocks in steps %}
  {{ "SHARED(1) " if is_one_item }}{
  {% for block in blocks %}
{{ calls_of(block) }}
  {%- endfor %}
  }
{% endfor %}
{% if workers > 1 %}
  // The last worker leaves the counters ready for the next launch.
  if (atomic_inc(FINISHED_WORKERS) == WORKERS - 1) REPEAT(int, number, WORKERS + 2) *COUNTER(number) = 0;
{% endif %}
}
