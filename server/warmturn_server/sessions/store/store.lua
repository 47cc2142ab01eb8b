-- The Valkey store's operations. ARGV is the operation's name, the caller's holder id, and then its own arguments.
-- A path is "tenant/id". valkey.py puts the script's flags and constants ahead of this.
--
--   format                   the format's version
--   session:PATH             hash: uid, etag, setup, state
--   messages:UID             list
--   turns:UID, replies:UID   by request id: a hash of turns, and a sorted set of their replies' positions
--   lease:PATH               hash that expires: holder, request_id, is_stopping
--   ids:TENANT, uids         sorted set of ids; set of all uids
--   recent:TENANT            sorted set of positions: "updated_at id"
--   ids:TENANT/LABEL, recent:TENANT/LABEL   the same, for the sessions that have a label
--   listed                   hash: "tenant/position/labels" by uid, to take a session out of those sets again
--   detached:PATH            hash: request_id, request, run_id, progress, is_stopping. No request or run_id: it failed
--   steps:PATH, running      list of that turn's steps; set of the paths whose detached turns have not ended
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

local function is_in_use(path)
  return is_leased(path) or call('SISMEMBER', 'running', path) == 1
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

local function listed_as(uid)
  return (call('HGET', 'listed', uid) or ''):match('(.-)/(.-)/(.*)')
end

local function unlist(uid)
  local tenant, position, labels = listed_as(uid)
  if not tenant then return end
  call('ZREM', 'recent:' .. tenant, position)
  for label in labels:gmatch('%S+') do
    call('ZREM', 'recent:' .. tenant .. '/' .. label, position)
    call('ZREM', 'ids:' .. tenant .. '/' .. label, position:match(' (.*)'))
  end
  call('HDEL', 'listed', uid)
end

-- Without its Z, a time that has no fraction of a second sorts before those that have one.
local function position_of(id, state)
  return cjson.decode(state).updated_at:match('[^Z]*') .. ' ' .. id
end

local function list(uid, tenant, id, state, labels)
  local position = position_of(id, state)
  unlist(uid)
  call('HSET', 'listed', uid, tenant .. '/' .. position .. '/' .. labels)
  call('ZADD', 'recent:' .. tenant, 0, position)
  for label in labels:gmatch('%S+') do
    call('ZADD', 'recent:' .. tenant .. '/' .. label, 0, position)
    call('ZADD', 'ids:' .. tenant .. '/' .. label, 0, id)
  end
end

-- Moves the store to format 2, and has `purge` look once more for what older releases have written.
local function shut_out_older_releases()
  if call('GET', 'format') == FORMAT_VERSION then return end
  call('SET', 'format', FORMAT_VERSION)
  call('DEL', 'recount')
  call('HSET', 'recount', 'keys', 0)
end

local function end_detached(path)
  call('UNLINK', 'detached:' .. path, PREFIX .. 'steps:' .. path)
  call('SREM', 'running', path)
end

-- Lists a session and counts its bytes, if an older release was the last to write it. Then it has no labels.
local function recount(path)
  local uid, etag, state = unpack(call('HMGET', 'session:' .. path, 'uid', 'etag', 'state'))
  local tenant, id = path:match('(.-)/(.*)')
  if select(2, listed_as(uid)) ~= position_of(id, state) then list(uid, tenant, id, state, '') end
  if etag ~= select(2, size_of(uid)) then
    set_size(uid, tenant, etag, call('HSTRLEN', 'session:' .. path, 'setup') + measure(uid, 0))
  end
end

local function recount_slice(cursor)
  local following, keys = unpack(redis.call('SCAN', cursor, 'MATCH', PREFIX .. 'session:*', 'COUNT', 100))
  for _, key in ipairs(keys) do recount(key:sub(#PREFIX + #'session:' + 1)) end
  return following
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

local function add_turn(uid, request_id, position, record)
  call('HSET', 'turns:' .. uid, request_id, record)
  call('ZADD', 'replies:' .. uid, position, request_id)
end

-- UNLINK frees a large value on another thread.
local function drop_messages(uid)
  for _, kind in ipairs({ 'messages:', 'turns:', 'replies:' }) do call('UNLINK', kind .. uid) end
end

local function row(path)
  local uid, etag, setup, state = unpack(call('HMGET', 'session:' .. path, 'uid', 'etag', 'setup', 'state'))
  if uid and (not is_overdue(path) or is_in_use(path)) then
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
  end_detached(path)
  unlist(uid)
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

local function has_labels(tenant, id, labels)
  for _, label in ipairs(labels) do
    if not call('ZSCORE', 'ids:' .. tenant .. '/' .. label, id) then return false end
  end
  return true
end

-- Walks the index of the rarest label.
function operations.page(labels, tenant, order, after, limit, max_bytes)
  local rows, room, index, num_seen = {}, tonumber(max_bytes), order .. ':' .. tenant, 0
  for number, label in ipairs(labels) do
    local other = order .. ':' .. tenant .. '/' .. label
    if number == 1 or call('ZCARD', other) < call('ZCARD', index) then index = other end
  end
  local command, first, last = 'ZRANGEBYLEX', '-', '+'
  if order == 'recent' then command, first, last = 'ZREVRANGEBYLEX', '+', '-' end
  repeat
    local positions = call(command, index, after == '' and first or '(' .. after, last, 'LIMIT', 0, 128)
    for _, position in ipairs(positions) do
      local id = position:match('[^ ]*$')
      local found = has_labels(tenant, id, labels) and row(tenant .. '/' .. id)
      -- An older release leaves the position behind when it deletes a session, whose id may then be used again.
      if found and (order == 'ids' or select(2, listed_as(found[2])) == position) then
        table.insert(rows, { position, found })
        room = room - #found[5] - #found[6]
      end
      after, num_seen = position, num_seen + 1
      if room < 0 or #rows == tonumber(limit) or num_seen == SCAN_LIMIT then return { rows, after } end
    end
  until #positions == 0
  return { rows, '' }
end

function operations.count(_, tenant)
  return { call('SCARD', 'uids'), call('ZCARD', 'ids:' .. tenant) }
end

function operations.stored_bytes(_, tenant)
  return stored_bytes(tenant)
end

function operations.tenants()
  return call('HKEYS', 'bytes')
end

function operations.turn_positions(_, path)
  return call('ZRANGE', 'replies:' .. (call('HGET', 'session:' .. path, 'uid') or ''), 0, -1, 'WITHSCORES')
end

-- Each turn is three more items after the messages.
function operations.stage(messages, tenant, uid, position, milliseconds, most_bytes, most_bytes_of_tenant, num_turns)
  if call('LLEN', 'messages:' .. uid) ~= tonumber(position) then return 'staging_lost' end
  local turns, growth = {}, 0
  for _ = 1, tonumber(num_turns) do
    local turn = {}
    for _, name in ipairs({ 'record', 'position', 'request_id' }) do turn[name] = table.remove(messages) end
    table.insert(turns, turn)
    growth = growth + #turn.record
  end
  growth = growth + total_length(messages)
  local refused = refusal(uid, tenant, growth, most_bytes, most_bytes_of_tenant)
  if refused then return refused end
  call('ZADD', 'staged', now() + milliseconds, uid)
  set_size(uid, tenant, '', size_of(uid) + growth)
  add_messages(uid, messages)
  for _, turn in ipairs(turns) do add_turn(uid, turn.request_id, turn.position, turn.record) end
  return 'done'
end

function operations.discard(_, uid)
  if call('ZREM', 'staged', uid) == 1 then
    drop_messages(uid)
    forget_size(uid)
  end
end

-- A session that an older release has only changed leaves no other sign.
function operations.patrol(_, cursor)
  return call('GET', 'format') == '1' and recount_slice(cursor) or 0
end

function operations.purge()
  for _, uid in ipairs(call('ZRANGEBYSCORE', 'staged', '-inf', now(), 'LIMIT', 0, 100)) do
    operations.discard(nil, uid)
  end
  -- The counts differ if an older release has created or deleted sessions. A pass then mends sizes and listings.
  local keys_at, sizes_at = unpack(call('HMGET', 'recount', 'keys', 'sizes'))
  local count = call('SCARD', 'uids')
  if not keys_at and call('HLEN', 'listed') == count and call('HLEN', 'sizes') == count + call('ZCARD', 'staged') then
    return 0
  end
  if not sizes_at then
    local cursor = recount_slice(keys_at or 0)
    call('HSET', 'recount', 'keys', cursor)
    if cursor ~= '0' then return 1 end
  end
  local cursor, entries = unpack(call('HSCAN', 'sizes', sizes_at or 0, 'COUNT', 100))
  for index = 1, #entries, 2 do
    local uid = entries[index]
    if call('SISMEMBER', 'uids', uid) == 0 and not call('ZSCORE', 'staged', uid) then
      unlist(uid)
      forget_size(uid)
    end
  end
  if cursor == '0' then
    call('DEL', 'recount')
    return 0
  end
  call('HSET', 'recount', 'sizes', cursor)
  return 1
end

function operations.commit(messages, path, uid, previous_etag, etag, state, setup, ttl, num_kept, request_id, turn,
                           most, most_of_tenant, most_bytes, most_bytes_of_tenant, labels)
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
    call('SETNX', 'format', 1)
    call('SADD', 'uids', uid)
    call('ZADD', 'ids:' .. tenant, 0, id)
    call('ZREM', 'staged', uid)
  end
  if labels ~= '' then shut_out_older_releases() end
  list(uid, tenant, id, state, labels)
  end_detached(path)
  set_size(uid, tenant, etag, size_of(uid) + growth)
  call('HSET', 'session:' .. path, 'uid', uid, 'etag', etag, 'state', state)
  if setup ~= '' then call('HSET', 'session:' .. path, 'setup', setup) end
  if ttl == '0' then call('ZREM', 'expiry', path) else call('ZADD', 'expiry', now() + ttl, path) end
  if num_kept < count then cut_messages(uid, num_kept) end
  add_messages(uid, messages)
  if request_id ~= '' then add_turn(uid, request_id, num_kept + #messages - 1, turn) end
  call('DEL', 'lease:' .. path)
  return 'done'
end

function operations.delete(_, path, etag)
  if not may_change(path, etag) then return 'conflict' end
  remove(path)
  call('DEL', 'lease:' .. path)
  return 'done'
end

function operations.remove(paths_and_uids)
  local removed = {}
  for index = 1, #paths_and_uids, 2 do
    local path, uid = paths_and_uids[index], paths_and_uids[index + 1]
    if call('HGET', 'session:' .. path, 'uid') == uid then
      remove(path)
      operations.request_stop(nil, path, '')
      table.insert(removed, uid)
    end
  end
  return removed
end

local function running_request_id(path)
  return call('SISMEMBER', 'running', path) == 1 and call('HGET', 'detached:' .. path, 'request_id')
end

function operations.start_turn(_, path, etag, run_id, request_id, request, progress)
  if not may_change(path, etag) or (request == '' and running_request_id(path) ~= request_id) then return 'conflict' end
  if request ~= '' then
    shut_out_older_releases()
    end_detached(path)
    call('HSET', 'detached:' .. path, 'request_id', request_id, 'request', request)
    call('SADD', 'running', path)
  end
  call('HSET', 'detached:' .. path, 'run_id', run_id, 'progress', progress)
  return 'done'
end

function operations.log_turns(items)
  local applied, at = {}, 1
  while at <= #items do
    local path, run_id, progress, start, has_failed, count = unpack(items, at, at + 5)
    local is_owner = call('HGET', 'detached:' .. path, 'run_id') == run_id
    if is_owner then
      call('HSET', 'detached:' .. path, 'progress', progress)
      if start == '0' then call('UNLINK', 'steps:' .. path) else call('LTRIM', 'steps:' .. path, 0, start - 1) end
      if count ~= '0' then call('RPUSH', 'steps:' .. path, unpack(items, at + 6, at + 5 + count)) end
      if has_failed == '1' then
        call('HDEL', 'detached:' .. path, 'request', 'run_id', 'is_stopping')
        call('SREM', 'running', path)
      end
    end
    table.insert(applied, is_owner and 1 or 0)
    at = at + 6 + count
  end
  return applied
end

function operations.read_turn(_, path, start, stop, with_request)
  local request_id, progress = unpack(call('HMGET', 'detached:' .. path, 'request_id', 'progress'))
  local request = with_request == '1' and call('HGET', 'detached:' .. path, 'request') or ''
  local steps = start == stop and {} or call('LRANGE', 'steps:' .. path, start, string.format('%d', stop - 1))
  return { request_id and { request_id, request, progress, steps }, call('HGET', 'lease:' .. path, 'request_id') }
end

function operations.drop_turn(_, path, request_id)
  local uid, etag = unpack(call('HMGET', 'session:' .. path, 'uid', 'etag'))
  if not uid then return 0 end
  if call('HGET', 'detached:' .. path, 'request_id') == request_id and not running_request_id(path) then
    end_detached(path)
  end
  recount(path)
  set_size(uid, path:match('[^/]*'), etag, size_of(uid) - call('HSTRLEN', 'turns:' .. uid, request_id))
  call('HDEL', 'turns:' .. uid, request_id)
  call('ZREM', 'replies:' .. uid, request_id)
  return (call('ZRANGE', 'replies:' .. uid, -1, -1, 'WITHSCORES')[2] or -1) + 1
end

function operations.abandoned_turns(_, limit)
  local found = {}
  for _, path in ipairs(call('SRANDMEMBER', 'running', SCAN_LIMIT)) do
    if #found < tonumber(limit) and not is_leased(path) then table.insert(found, { path, running_request_id(path) }) end
  end
  return found
end

function operations.acquire(_, path, milliseconds, request_id, detach)
  local running = running_request_id(path)
  if is_anothers(path) or (running and not (detach == '1' and running == request_id)) then return 0 end
  if is_overdue(path) and not running then remove(path) end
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
  local detached = running_request_id(path) -- it may be between two replicas
  local running = detached or call('HGET', 'lease:' .. path, 'request_id')
  if not running or (request_id ~= '' and request_id ~= running) then return 0 end
  call('HSET', (detached and 'detached:' or 'lease:') .. path, 'is_stopping', 1)
  return 1
end

function operations.stopping(paths)
  local marks = {}
  for index, path in ipairs(paths) do
    marks[index] = call('HEXISTS', 'lease:' .. path, 'is_stopping') + call('HEXISTS', 'detached:' .. path, 'is_stopping')
  end
  return marks
end

function operations.expire(_, limit)
  local count, num_in_use = 0, 0
  repeat
    local paths = call('ZRANGEBYSCORE', 'expiry', '-inf', now(), 'LIMIT', num_in_use, limit - count)
    for _, path in ipairs(paths) do
      if is_in_use(path) then
        num_in_use = num_in_use + 1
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
if version and version ~= '1' and version ~= FORMAT_VERSION then return { version, false } end

-- ARGV[3] counts the single arguments. The rest is a list, which may be too long to unpack.
local last_single, items = 3 + ARGV[3], {}
for index = last_single + 1, #ARGV do table.insert(items, ARGV[index]) end
return { FORMAT_VERSION, operations[ARGV[1]](items, unpack(ARGV, 4, last_single)) or false }
