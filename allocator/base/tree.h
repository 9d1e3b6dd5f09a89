/* An ordered set of nodes that are embedded in their records: a treap, so each operation takes
 * logarithmic time and allocates nothing. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Ordered by key, then by tie. No two nodes of a tree have the same tie. */
typedef struct pw_node {
    uint64_t key, tie;
    struct pw_node *smaller, *larger;
    uint32_t priority;
} pw_node;

static inline uint32_t pw_tree_priority(const pw_node *node) {
    uint64_t value = (node->tie ^ node->tie >> 29) * 0x9E3779B97F4A7C15ULL;
    return (uint32_t)((value ^ value >> 32) * 0x9E3779B97F4A7C15ULL >> 32);
}

static inline bool pw_tree_precedes(const pw_node *node, uint64_t key, uint64_t tie) {
    return node->key != key ? node->key < key : node->tie < tie;
}

/* The record that a node, which is not NULL, is the given member of. */
#define PW_RECORD_OF(node, type, member) ((type *)((uintptr_t)(node)-offsetof(type, member)))

/* The same as an insertion, for a tree that is empty. */
static inline void pw_tree_plant(pw_node **root, pw_node *node) {
    node->smaller = node->larger = NULL;
    node->priority = pw_tree_priority(node);
    *root = node;
}

static inline bool pw_tree_is_alone(const pw_node *root) {
    return !((uintptr_t)root->smaller | (uintptr_t)root->larger);
}

void pw_tree_insert(pw_node **root, pw_node *node);
void pw_tree_remove(pw_node **root, const pw_node *node);

/* The first node at or after a place, and the last at or before it; or NULL. */
pw_node *pw_tree_from(pw_node *root, uint64_t key, uint64_t tie);
pw_node *pw_tree_up_to(pw_node *root, uint64_t key, uint64_t tie);

static inline pw_node *pw_tree_first(pw_node *root) { return pw_tree_from(root, 0, 0); }

static inline pw_node *pw_tree_last(pw_node *root) {
    return pw_tree_up_to(root, UINT64_MAX, UINT64_MAX);
}

static inline pw_node *pw_tree_next(pw_node *root, const pw_node *node) {
    return pw_tree_from(root, node->key, node->tie + 1);
}
