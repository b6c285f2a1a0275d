"""Saves a response in Redis, within its API key's share of the memory.

With its own eviction, Redis would drop everyone's responses and rate limit counts to make room for one key's responses.
So all responses together get half of `maxmemory`. Beyond that, the key that stores the most loses its oldest response.
"""

from pdserve.router.accounts.local_store import ENTRY_BYTES, owner_of

BYTES_WITHOUT_MAXMEMORY = 2**30

# `shares` is a sorted set of the keys' digests, scored by the bytes that each key stores. `shares:DIGEST` is a sorted
# set with a member "BYTES NAME" for each of that key's responses, scored by its expiry.
_SAVE_SCRIPT = """
local prefix, name, owner, value = ARGV[1], ARGV[2], ARGV[3], ARGV[4]
local lifetime, longest_lifetime, entry_bytes, room = ARGV[5], ARGV[6], tonumber(ARGV[7]), tonumber(ARGV[8])
local shares = prefix .. 'shares'
local clock = redis.call('TIME')
local now = clock[1] + clock[2] / 1e6

local function member_for(length)
  return string.format('%d %s', length + entry_bytes, name)
end

local function forget(whose, member)
  local size = tonumber(string.match(member, '^%d+'))
  if redis.call('ZREM', shares .. ':' .. whose, member) == 0 then return 0 end
  redis.call('ZINCRBY', shares, -size, whose)
  return size
end

if redis.call('EXISTS', KEYS[1]) == 1 then
  if value ~= '' then return end
  forget(owner, member_for(redis.call('STRLEN', KEYS[1])))
end
local own = shares .. ':' .. owner
for _, expired in ipairs(redis.call('ZRANGEBYSCORE', own, 0, now, 'LIMIT', 0, 100)) do forget(owner, expired) end
redis.call('SET', KEYS[1], value, 'EX', lifetime)
if redis.call('ZADD', own, string.format('%.6f', now + lifetime), member_for(#value)) == 1 then
  redis.call('ZINCRBY', shares, #value + entry_bytes, owner)
end
redis.call('EXPIRE', own, longest_lifetime)
redis.call('EXPIRE', shares, longest_lifetime)

local memory = redis.pcall('INFO', 'memory')
local maxmemory = type(memory) == 'string' and tonumber(string.match(memory, '\\nmaxmemory:(%d+)')) or 0
if maxmemory > 0 then room = maxmemory / 2 end
local sizes = redis.call('ZRANGE', shares, 0, -1, 'WITHSCORES')
for i = 1, #sizes, 2 do
  if redis.call('EXISTS', shares .. ':' .. sizes[i]) == 1 then
    room = room - sizes[i + 1]
  else
    redis.call('ZREM', shares, sizes[i])
  end
end
while room < 0 do
  local largest = redis.call('ZREVRANGE', shares, 0, 0)[1]
  local oldest = largest and redis.call('ZRANGE', shares .. ':' .. largest, 0, 0)[1]
  if not oldest then break end
  redis.call('DEL', prefix .. 'responses:' .. string.match(oldest, ' (.*)'))
  room = room + forget(largest, oldest)
end
"""


def save_command(prefix: str, name: str, value: bytes, *, lifetime_s: int, max_lifetime_s: int) -> list[object]:
    """Returns the command that saves `value`. Only an empty value, which marks a deletion, replaces an earlier one."""
    arguments = [prefix, name, owner_of(name), value, lifetime_s, max_lifetime_s, ENTRY_BYTES, BYTES_WITHOUT_MAXMEMORY]
    return ["EVAL", _SAVE_SCRIPT, 1, f"{prefix}responses:{name}", *arguments]
