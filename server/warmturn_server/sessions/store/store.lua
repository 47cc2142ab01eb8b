-- The Valkey store's operations. ARGV is the operation's name, the caller's holder id, and then its own arguments.
-- A path is "tenant/id". valkey.py puts the script's flags and constants ahead of this.
--
--   format                   the format's version
--   session:PATH             hash: uid, etag, setup, state
--   messages:UID             list
--   turns:UID, replies:UID   by request id: a hash of turns, and a sorted set of their replies' positions
--   lease:PATH               hash that expires: holder, request_id, is_stopping
--   ids:TENANT, uids         sorted set of ids; set of all uids
--   expiry                   sorted set of paths, by time in milliseconds
--   staged                   sorted set of the uids whose messages wait for a commit, by when they are given up
--   sizes, bytes             hashes: "bytes/etag/tenant" by uid, and the total by tenant
--   recount                  hash: the cursors of `purge`
--   removals, removed        list of the latest deleted uids; count of all

local holder = ARGV[2]
local operations = {}

local function call(command, key, ...)
  return redis.call(command, PREFIX .. key, ...)
end

local function now()
  local time = redis.call('TIME')
  return time[1] * 1000 + math.floor(time[2] / 1000)
end

local function is_overdue(path)
  local at = call('ZSCORE', 'expiry', path)
  return at and tonumber(at) <= now()
end

local function is_leased(path)
  return call('EXISTS', 'lease:' .. path) == 1
end

local function is_anothers(path)
  local other = call('HGET', 'lease:' .. path, 'holder')
  return other and other ~= holder
end

local function may_change(path, etag)
  return (call('HGET', 'session:' .. path, 'etag') or '') == etag and not is_anothers(path)
end

local function size_of(uid)
  local size, etag, tenant = (call('HGET', 'sizes', uid) or '0//'):match('(%d+)/(.-)/(.*)')
  return tonumber(size), etag, tenant
end

local function stored_bytes(tenant)
  return tonumber(call('HGET', 'bytes', tenant) or 0)
end

local function set_size(uid, tenant, etag, size)
  call('HINCRBY', 'bytes', tenant, size - size_of(uid))
  call('HSET', 'sizes', uid, string.format('%d/%s/%s', size, etag, tenant))
end

local function forget_size(uid)
  local size, _, tenant = size_of(uid)
  if call('HDEL', 'sizes', uid) == 1 then call('HINCRBY', 'bytes', tenant, 0 - size) end
end

local function total_length(texts)
  local total = 0
  for _, text in ipairs(texts) do total = total + #text end
  return total
end

-- Returns the bytes of a session's messages from a position on, with their turns.
local function measure(uid, start)
  local total = 0
  for first = start, call('LLEN', 'messages:' .. uid) - 1, 128 do
    total = total + total_length(call('LRANGE', 'messages:' .. uid, first, first + 127))
  end
  for _, request_id in ipairs(call('ZRANGEBYSCORE', 'replies:' .. uid, start, '+inf')) do
    total = total + call('HSTRLEN', 'turns:' .. uid, request_id)
  end
  return total
end

-- Counts a session's bytes if a release without byte quotas was the last to write it.
local function recount(path)
  local uid, etag = unpack(call('HMGET', 'session:' .. path, 'uid', 'etag'))
  if etag ~= select(2, size_of(uid)) then
    set_size(uid, path:match('(.-)/'), etag, call('HSTRLEN', 'session:' .. path, 'setup') + measure(uid, 0))
  end
end

local function refusal(uid, tenant, growth, most_bytes, most_bytes_of_tenant)
  if growth <= 0 then return end
  if size_of(uid) + growth > tonumber(most_bytes) then return 'session_bytes_reached' end
  if stored_bytes(tenant) + growth > tonumber(most_bytes_of_tenant) then return 'tenant_bytes_reached' end
end

local function add_messages(uid, messages)
  for first = 1, #messages, 1000 do
    call('RPUSH', 'messages:' .. uid, unpack(messages, first, math.min(first + 999, #messages)))
  end
end

-- UNLINK frees a large value on another thread.
local function drop_messages(uid)
  for _, kind in ipairs({ 'messages:', 'turns:', 'replies:' }) do call('UNLINK', kind .. uid) end
end

local function row(path)
  local uid, etag, setup, state = unpack(call('HMGET', 'session:' .. path, 'uid', 'etag', 'setup', 'state'))
  if uid and (not is_overdue(path) or is_leased(path)) then
    return { path:match('/(.*)'), uid, etag, call('LLEN', 'messages:' .. uid), setup, state, (size_of(uid)) }
  end
end

local function remove(path)
  local uid, tenant, id = call('HGET', 'session:' .. path, 'uid'), path:match('(.-)/(.*)')
  call('ZREM', 'expiry', path)
  call('ZREM', 'ids:' .. tenant, id)
  if not uid then return end
  call('DEL', 'session:' .. path)
  drop_messages(uid)
  forget_size(uid)
  call('SREM', 'uids', uid)
  call('RPUSH', 'removals', uid)
  call('LTRIM', 'removals', -REMOVALS_KEPT, -1)
  call('INCR', 'removed')
end

local function cut_messages(uid, num_kept)
  if num_kept == 0 then return drop_messages(uid) end
  call('LTRIM', 'messages:' .. uid, 0, num_kept - 1)
  for _, request_id in ipairs(call('ZRANGEBYSCORE', 'replies:' .. uid, num_kept, '+inf')) do
    call('HDEL', 'turns:' .. uid, request_id)
    call('ZREM', 'replies:' .. uid, request_id)
  end
end

function operations.read(_, path, start, stop, max_bytes, request_id)
  local found, messages, room = row(path), {}, tonumber(max_bytes)
  if not found then return false end
  stop = math.min(tonumber(stop), found[4])
  for first = tonumber(start), stop - 1, 16 do
    for _, message in ipairs(call('LRANGE', 'messages:' .. found[2], first, math.min(first + 16, stop) - 1)) do
      if room >= 0 then table.insert(messages, message) end
      room = room - #message
    end
    if room < 0 then break end
  end
  return { found, messages, call('HGET', 'turns:' .. found[2], request_id) }
end

function operations.page(_, tenant, after, limit, max_bytes)
  local rows, room = {}, tonumber(max_bytes)
  repeat
    local ids = call('ZRANGEBYLEX', 'ids:' .. tenant, '(' .. after, '+', 'LIMIT', 0, 128)
    for _, id in ipairs(ids) do
      local found = row(tenant .. '/' .. id)
      if found then
        table.insert(rows, found)
        room = room - #found[5] - #found[6]
        if room < 0 or #rows == tonumber(limit) then return rows end
      end
      after = id
    end
  until #ids == 0
  return rows
end

function operations.count(_, tenant)
  return { call('SCARD', 'uids'), call('ZCARD', 'ids:' .. tenant) }
end

function operations.stored_bytes(_, tenant)
  return stored_bytes(tenant)
end

function operations.stage(messages, tenant, uid, position, milliseconds, most_bytes, most_bytes_of_tenant)
  if call('LLEN', 'messages:' .. uid) ~= tonumber(position) then return 'staging_lost' end
  local growth = total_length(messages)
  local refused = refusal(uid, tenant, growth, most_bytes, most_bytes_of_tenant)
  if refused then return refused end
  call('ZADD', 'staged', now() + milliseconds, uid)
  set_size(uid, tenant, '', size_of(uid) + growth)
  add_messages(uid, messages)
  return 'done'
end

function operations.discard(_, uid)
  if call('ZREM', 'staged', uid) == 1 then
    drop_messages(uid)
    forget_size(uid)
  end
end

function operations.purge()
  for _, uid in ipairs(call('ZRANGEBYSCORE', 'staged', '-inf', now(), 'LIMIT', 0, 100)) do
    operations.discard(nil, uid)
  end
  -- The counts differ if a release without byte quotas has created or deleted sessions. A pass then mends the sizes.
  local keys_at, sizes_at = unpack(call('HMGET', 'recount', 'keys', 'sizes'))
  if not keys_at and call('HLEN', 'sizes') == call('SCARD', 'uids') + call('ZCARD', 'staged') then return 0 end
  if not sizes_at then
    local cursor, keys = unpack(redis.call('SCAN', keys_at or 0, 'MATCH', PREFIX .. 'session:*', 'COUNT', 100))
    for _, key in ipairs(keys) do recount(key:sub(#PREFIX + #'session:' + 1)) end
    call('HSET', 'recount', 'keys', cursor)
    if cursor ~= '0' then return 1 end
  end
  local cursor, entries = unpack(call('HSCAN', 'sizes', sizes_at or 0, 'COUNT', 100))
  for index = 1, #entries, 2 do
    local uid = entries[index]
    if call('SISMEMBER', 'uids', uid) == 0 and not call('ZSCORE', 'staged', uid) then forget_size(uid) end
  end
  if cursor == '0' then
    call('DEL', 'recount')
    return 0
  end
  call('HSET', 'recount', 'sizes', cursor)
  return 1
end

function operations.commit(messages, path, uid, previous_etag, etag, state, setup, ttl, num_kept, request_id, turn,
                           most, most_of_tenant, most_bytes, most_bytes_of_tenant)
  local tenant, id = path:match('(.-)/(.*)')
  local count, old_setup = call('LLEN', 'messages:' .. uid), call('HSTRLEN', 'session:' .. path, 'setup')
  num_kept = tonumber(num_kept)
  if not may_change(path, previous_etag) then return 'conflict' end
  if previous_etag == '' then
    if call('SCARD', 'uids') >= tonumber(most) then return 'total_reached' end
    if call('ZCARD', 'ids:' .. tenant) >= tonumber(most_of_tenant) then return 'tenant_reached' end
    if count ~= num_kept then return 'staging_lost' end
  else
    recount(path)
  end
  local growth = total_length(messages) + (setup ~= '' and #setup - old_setup or 0)
  if request_id ~= '' then growth = growth + #turn end
  if num_kept < count then growth = growth - (num_kept == 0 and size_of(uid) - old_setup or measure(uid, num_kept)) end
  local refused = refusal(uid, tenant, growth, most_bytes, most_bytes_of_tenant)
  if refused then return refused end
  if previous_etag == '' then
    call('SETNX', 'format', FORMAT_VERSION)
    call('SADD', 'uids', uid)
    call('ZADD', 'ids:' .. tenant, 0, id)
    call('ZREM', 'staged', uid)
  end
  set_size(uid, tenant, etag, size_of(uid) + growth)
  call('HSET', 'session:' .. path, 'uid', uid, 'etag', etag, 'state', state)
  if setup ~= '' then call('HSET', 'session:' .. path, 'setup', setup) end
  if ttl == '0' then call('ZREM', 'expiry', path) else call('ZADD', 'expiry', now() + ttl, path) end
  if num_kept < count then cut_messages(uid, num_kept) end
  add_messages(uid, messages)
  if request_id ~= '' then
    call('HSET', 'turns:' .. uid, request_id, turn)
    call('ZADD', 'replies:' .. uid, num_kept + #messages - 1, request_id)
  end
  call('DEL', 'lease:' .. path)
  return 'done'
end

function operations.delete(_, path, etag)
  if not may_change(path, etag) then return 'conflict' end
  remove(path)
  call('DEL', 'lease:' .. path)
  return 'done'
end

function operations.acquire(_, path, milliseconds, request_id)
  if is_anothers(path) then return 0 end
  if is_overdue(path) then remove(path) end
  call('DEL', 'lease:' .. path)
  call('HSET', 'lease:' .. path, 'holder', holder)
  if request_id then call('HSET', 'lease:' .. path, 'request_id', request_id) end
  return call('PEXPIRE', 'lease:' .. path, milliseconds)
end

function operations.renew(paths, milliseconds)
  local kept = {}
  for index, path in ipairs(paths) do
    kept[index] = is_anothers(path) and 0 or call('PEXPIRE', 'lease:' .. path, milliseconds)
  end
  return kept
end

function operations.release(_, path)
  if not is_anothers(path) then call('DEL', 'lease:' .. path) end
end

function operations.request_stop(_, path, request_id)
  local running = call('HGET', 'lease:' .. path, 'request_id')
  if not running or (request_id ~= '' and request_id ~= running) then return 0 end
  call('HSET', 'lease:' .. path, 'is_stopping', 1)
  return 1
end

function operations.stopping(paths)
  local marks = {}
  for index, path in ipairs(paths) do marks[index] = call('HEXISTS', 'lease:' .. path, 'is_stopping') end
  return marks
end

function operations.expire(_, limit)
  local count, num_leased = 0, 0
  repeat
    local paths = call('ZRANGEBYSCORE', 'expiry', '-inf', now(), 'LIMIT', num_leased, limit - count)
    for _, path in ipairs(paths) do
      if is_leased(path) then
        num_leased = num_leased + 1
      else
        remove(path)
        count = count + 1
      end
    end
  until #paths == 0 or count == tonumber(limit)
  return count
end

function operations.removed_since(_, cursor)
  local last = tonumber(call('GET', 'removed') or 0)
  local count = cursor and last - cursor
  if not count or count < 0 or count > call('LLEN', 'removals') then return { last, false } end
  return { last, count == 0 and {} or call('LRANGE', 'removals', -count, -1) }
end

function operations.missing(uids)
  local missing = {}
  for _, uid in ipairs(uids) do
    if call('SISMEMBER', 'uids', uid) == 0 then table.insert(missing, uid) end
  end
  return missing
end

-- A reply is the store's format and the operation's result. The format is checked on every call,
-- because a newer replica may upgrade the store under this one.
local version = call('GET', 'format')
if version and version ~= FORMAT_VERSION then return { version, false } end

-- ARGV[3] counts the single arguments. The rest is a list, which may be too long to unpack.
local last_single, list = 3 + ARGV[3], {}
for index = last_single + 1, #ARGV do table.insert(list, ARGV[index]) end
return { FORMAT_VERSION, operations[ARGV[1]](list, unpack(ARGV, 4, last_single)) or false }
