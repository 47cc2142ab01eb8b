-- The Valkey store's operations. ARGV is the operation's name, the caller's holder id, and then its own arguments.
-- A path is "tenant/id". valkey.py puts the script's flags and constants ahead of this.
--
--   format                   the format's version
--   session:PATH             hash: uid, etag, setup, state
--   messages:UID             list
--   turns:UID, replies:UID   by request id: a hash of turns, and a sorted set of their replies' positions
--   image:DIGEST             an image's file
--   images, uses:UID         hashes: by digest, how often all messages have it, and how often one session's do
--   lease:PATH               hash that expires: holder, request_id, is_stopping
--   ids:TENANT, uids         sorted set of ids; set of all uids
--   recent:TENANT            sorted set of positions: "updated_at id"
--   ids:TENANT/LABEL, recent:TENANT/LABEL   the same, for the sessions that have a label
--   listed                   hash: "tenant/position/labels" by uid, to take a session out of those sets again
--   detached:PATH            hash: request_id, request, run_id, progress, is_stopping, bytes. No run_id: it failed
--   steps:PATH, running      list of that turn's steps; set of the paths whose detached turns have not ended
--   expiry                   sorted set of paths, by time in milliseconds
--   staged                   sorted set of the uids whose messages wait for a commit, by when they are given up
--   sizes, bytes             hashes: "bytes/etag/tenant" by uid, and the total by tenant
--   migration                hash: the cursors of an unfinished `migrate`
--   removals, removed        list of the latest deleted or replaced uids; count of all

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

-- A record's keys are sorted, so one that has images starts with them.
local function images_in(messages)
  local images = {}
  for _, message in ipairs(messages) do
    for _, image in ipairs(message:sub(1, 10) == '{"images":' and cjson.decode(message).images or {}) do
      table.insert(images, image)
    end
  end
  return images
end

local function size_with_images(messages)
  local total = total_length(messages)
  for _, image in ipairs(images_in(messages)) do total = total + image.size end
  return total
end

-- Those that have lost their last use. They go when the operation ends, since it may add their messages again.
local unused_images = {}

local function count_uses(uid, digest, count)
  if call('HINCRBY', 'uses:' .. uid, digest, count) == 0 then call('HDEL', 'uses:' .. uid, digest) end
  unused_images[digest] = call('HINCRBY', 'images', digest, count) == 0 or nil
end

local function release_images(uid, start, stop)
  for first = start, call('EXISTS', 'uses:' .. uid) == 1 and stop - 1 or -1, 128 do
    for _, image in ipairs(images_in(call('LRANGE', 'messages:' .. uid, first, math.min(first + 128, stop) - 1))) do
      count_uses(uid, image.digest, -1)
    end
  end
end

-- Takes pairs of a digest and a file off the end of a list.
local function take_files(items, count)
  local files = {}
  for _ = 1, tonumber(count) do
    local file = table.remove(items)
    files[table.remove(items)] = file
  end
  return files
end

local function lacks_a_file(messages, files)
  for _, image in ipairs(images_in(messages)) do
    if not files[image.digest] and call('EXISTS', 'image:' .. image.digest) == 0 then return true end
  end
end

local function turns_between(uid, start, stop)
  return call('ZRANGEBYSCORE', 'replies:' .. uid, start, '(' .. stop)
end

-- Returns the bytes of a session's messages from `start` up to `stop`, with their turns.
local function measure(uid, start, stop)
  local total = 0
  for first = start, stop - 1, 128 do
    total = total + size_with_images(call('LRANGE', 'messages:' .. uid, first, math.min(first + 128, stop) - 1))
  end
  for _, request_id in ipairs(turns_between(uid, start, stop)) do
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

local function detached_size(path)
  return tonumber(call('HGET', 'detached:' .. path, 'bytes') or 0)
end

local function set_detached_size(path, size)
  call('HINCRBY', 'bytes', path:match('[^/]*'), size - detached_size(path))
  call('HSET', 'detached:' .. path, 'bytes', size)
end

local function set_progress(path, progress)
  set_detached_size(path, detached_size(path) + #progress - call('HSTRLEN', 'detached:' .. path, 'progress'))
  call('HSET', 'detached:' .. path, 'progress', progress)
end

local function end_detached(path)
  if call('EXISTS', 'detached:' .. path) == 0 then return end
  set_detached_size(path, 0)
  call('UNLINK', 'detached:' .. path, PREFIX .. 'steps:' .. path)
  call('SREM', 'running', path)
end

local function set_ttl(path, milliseconds)
  if milliseconds == '0' then call('ZREM', 'expiry', path) else call('ZADD', 'expiry', now() + milliseconds, path) end
end

local function log_removal(uid)
  call('SREM', 'uids', uid)
  call('RPUSH', 'removals', uid)
  call('LTRIM', 'removals', -REMOVALS_KEPT, -1)
  call('INCR', 'removed')
end

local function replace_uid(old, new)
  for _, kind in ipairs({ 'messages:', 'turns:', 'replies:', 'uses:' }) do
    if call('EXISTS', kind .. old) == 1 then call('RENAME', kind .. old, PREFIX .. kind .. new) end
  end
  for _, hash in ipairs({ 'sizes', 'listed' }) do
    call('HSET', hash, new, call('HGET', hash, old))
    call('HDEL', hash, old)
  end
  call('SADD', 'uids', new)
  log_removal(old)
end

-- `freed` is what the tenant gets back beside the session's own size.
local function refusal(uid, tenant, growth, most_bytes, most_bytes_of_tenant, freed)
  if growth <= 0 then return end
  if size_of(uid) + growth > tonumber(most_bytes) then return 'session_bytes_reached' end
  if stored_bytes(tenant) - freed + growth > tonumber(most_bytes_of_tenant) then return 'tenant_bytes_reached' end
end

local function add_messages(uid, messages, files)
  for _, image in ipairs(images_in(messages)) do
    if files[image.digest] then call('SETNX', 'image:' .. image.digest, files[image.digest]) end
    count_uses(uid, image.digest, 1)
  end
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
  local uses = call('HGETALL', 'uses:' .. uid)
  for index = 1, #uses, 2 do count_uses(uid, uses[index], 0 - uses[index + 1]) end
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
  log_removal(uid)
end

local function drop_turn(uid, request_id)
  call('HDEL', 'turns:' .. uid, request_id)
  call('ZREM', 'replies:' .. uid, request_id)
end

local function cut_messages(uid, num_kept)
  if num_kept == 0 then return drop_messages(uid) end
  release_images(uid, num_kept, call('LLEN', 'messages:' .. uid))
  call('LTRIM', 'messages:' .. uid, 0, num_kept - 1)
  for _, request_id in ipairs(turns_between(uid, num_kept, '+inf')) do drop_turn(uid, request_id) end
end

function operations.read(_, path, start, stop, max_bytes, request_id)
  local found, messages, room = row(path), {}, tonumber(max_bytes)
  if not found then return false end
  start, stop = tonumber(start), math.min(tonumber(stop), found[4])
  for first = start < 0 and math.max(0, found[4] + start) or start, stop - 1, 16 do
    for _, message in ipairs(call('LRANGE', 'messages:' .. found[2], first, math.min(first + 16, stop) - 1)) do
      if room >= 0 then table.insert(messages, message) end
      room = room - #message
    end
    if room < 0 then break end
  end
  local position = call('ZSCORE', 'replies:' .. found[2], request_id)
  return { found, messages, call('HGET', 'turns:' .. found[2], request_id), position and tonumber(position) }
end

function operations.read_image(_, digest)
  return call('GET', 'image:' .. digest)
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
      if found then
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

-- Each turn is three more items after the messages, and the images' files follow those.
function operations.stage(messages, tenant, uid, position, milliseconds, most_bytes, most_bytes_of_tenant, num_turns,
                          num_files)
  local files = take_files(messages, num_files)
  local is_lost = position ~= '0' and not call('ZSCORE', 'staged', uid)
  if is_lost or call('LLEN', 'messages:' .. uid) ~= tonumber(position) then return 'staging_lost' end
  local turns, growth = {}, 0
  for _ = 1, tonumber(num_turns) do
    local turn = {}
    for _, name in ipairs({ 'record', 'position', 'request_id' }) do turn[name] = table.remove(messages) end
    table.insert(turns, turn)
    growth = growth + #turn.record
  end
  if lacks_a_file(messages, files) then return 'image_missing' end
  growth = growth + size_with_images(messages)
  local refused = refusal(uid, tenant, growth, most_bytes, most_bytes_of_tenant, 0)
  if refused then return refused end
  call('ZADD', 'staged', now() + milliseconds, uid)
  set_size(uid, tenant, '', size_of(uid) + growth)
  add_messages(uid, messages, files)
  for _, turn in ipairs(turns) do add_turn(uid, turn.request_id, turn.position, turn.record) end
  return 'done'
end

function operations.discard(_, uid)
  if call('ZREM', 'staged', uid) == 1 then
    drop_messages(uid)
    forget_size(uid)
  end
end

function operations.purge()
  local uids = call('ZRANGEBYSCORE', 'staged', '-inf', now(), 'LIMIT', 0, 100)
  for _, uid in ipairs(uids) do operations.discard(nil, uid) end
  return #uids
end

-- Format 1 may lack a session's listing and size, or have outdated ones. Format 2 lacks its detached turn's size.
local function migrate_session(path)
  local uid, etag, state = unpack(call('HMGET', 'session:' .. path, 'uid', 'etag', 'state'))
  local tenant, id = path:match('(.-)/(.*)')
  if select(2, listed_as(uid)) ~= position_of(id, state) then list(uid, tenant, id, state, '') end
  if etag ~= select(2, size_of(uid)) then
    local size = call('HSTRLEN', 'session:' .. path, 'setup') + measure(uid, 0, call('LLEN', 'messages:' .. uid))
    set_size(uid, tenant, etag, size)
  end
  if call('EXISTS', 'detached:' .. path) == 1 then
    if call('SISMEMBER', 'running', path) == 0 then call('UNLINK', 'steps:' .. path) end
    local size = call('HSTRLEN', 'detached:' .. path, 'request') + call('HSTRLEN', 'detached:' .. path, 'progress')
    set_detached_size(path, size + total_length(call('LRANGE', 'steps:' .. path, 0, -1)))
  end
end

function operations.is_outdated()
  return 0 -- or else the check of the format, below, has answered
end

-- Does a slice, and returns 1 if more is left. It sets the format first, which stops older replicas from writing.
function operations.migrate()
  local version = call('GET', 'format')
  if version ~= FORMAT_VERSION then
    call('SET', 'format', FORMAT_VERSION)
    call('DEL', 'recount') -- format 2's cursors
    if version then call('HSET', 'migration', 'sessions', 0) end
    return version and 1 or 0
  end
  local sessions_at, sizes_at = unpack(call('HMGET', 'migration', 'sessions', 'sizes'))
  if sizes_at then -- drops what format 1 has left of deleted sessions
    local cursor, entries = unpack(call('HSCAN', 'sizes', sizes_at, 'COUNT', 100))
    for index = 1, #entries, 2 do
      local uid = entries[index]
      if call('SISMEMBER', 'uids', uid) == 0 and not call('ZSCORE', 'staged', uid) then
        unlist(uid)
        forget_size(uid)
      end
    end
    if cursor == '0' then call('DEL', 'migration') else call('HSET', 'migration', 'sizes', cursor) end
  elseif sessions_at then
    local cursor, keys = unpack(redis.call('SCAN', sessions_at, 'MATCH', PREFIX .. 'session:*', 'COUNT', 100))
    for _, key in ipairs(keys) do migrate_session(key:sub(#PREFIX + #'session:' + 1)) end
    call('HSET', 'migration', cursor == '0' and 'sizes' or 'sessions', cursor)
  end
  return call('EXISTS', 'migration')
end

function operations.commit(messages, path, uid, previous_etag, etag, state, setup, ttl, num_kept, request_id, turn,
                           most, most_of_tenant, most_bytes, most_bytes_of_tenant, labels, num_files)
  local tenant, id = path:match('(.-)/(.*)')
  local files = take_files(messages, num_files)
  local old_uid = call('HGET', 'session:' .. path, 'uid') or uid
  local count, old_setup = call('LLEN', 'messages:' .. old_uid), call('HSTRLEN', 'session:' .. path, 'setup')
  num_kept = tonumber(num_kept)
  if not may_change(path, previous_etag) then return 'conflict' end
  if previous_etag == '' then
    if call('SCARD', 'uids') >= tonumber(most) then return 'total_reached' end
    if call('ZCARD', 'ids:' .. tenant) >= tonumber(most_of_tenant) then return 'tenant_reached' end
    if count ~= num_kept then return 'staging_lost' end
  end
  if lacks_a_file(messages, files) then return 'image_missing' end
  local growth = size_with_images(messages) + (setup ~= '' and #setup - old_setup or 0)
  if request_id ~= '' then growth = growth + #turn end
  if num_kept < count then
    growth = growth - (num_kept == 0 and size_of(old_uid) - old_setup or measure(old_uid, num_kept, count))
  end
  local refused = refusal(old_uid, tenant, growth, most_bytes, most_bytes_of_tenant, detached_size(path))
  if refused then return refused end
  if old_uid ~= uid then replace_uid(old_uid, uid) end
  if previous_etag == '' then
    call('SETNX', 'format', FORMAT_VERSION)
    call('SADD', 'uids', uid)
    call('ZADD', 'ids:' .. tenant, 0, id)
    call('ZREM', 'staged', uid)
  end
  list(uid, tenant, id, state, labels)
  end_detached(path)
  set_size(uid, tenant, etag, size_of(uid) + growth)
  call('HSET', 'session:' .. path, 'uid', uid, 'etag', etag, 'state', state)
  if setup ~= '' then call('HSET', 'session:' .. path, 'setup', setup) end
  set_ttl(path, ttl)
  if num_kept < count then cut_messages(uid, num_kept) end
  add_messages(uid, messages, files)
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

function operations.splice(_, path, uid, previous_etag, etag, state, start, stop, request_id, expires_without_turns)
  local old_uid, old_etag = unpack(call('HMGET', 'session:' .. path, 'uid', 'etag'))
  if old_etag ~= previous_etag then return 'conflict' end
  replace_uid(old_uid, uid)
  start, stop = tonumber(start), tonumber(stop)
  local freed = call('HSTRLEN', 'turns:' .. uid, request_id)
  drop_turn(uid, request_id)
  set_size(uid, path:match('[^/]*'), etag, size_of(uid) - freed - measure(uid, start, stop))
  for _, inside in ipairs(turns_between(uid, start, stop)) do drop_turn(uid, inside) end
  release_images(uid, start, stop)
  -- A list loses inner items only by their value, and no message is empty.
  for position = start, stop - 1 do call('LSET', 'messages:' .. uid, position, '') end
  call('LREM', 'messages:' .. uid, stop - start, '')
  for _, later in ipairs(turns_between(uid, stop, '+inf')) do call('ZINCRBY', 'replies:' .. uid, start - stop, later) end
  if call('HGET', 'detached:' .. path, 'request_id') == request_id and not running_request_id(path) then
    end_detached(path)
  end
  call('HSET', 'session:' .. path, 'uid', uid, 'etag', etag, 'state', state)
  if expires_without_turns == '1' and call('EXISTS', 'turns:' .. uid, PREFIX .. 'detached:' .. path) == 0 then
    call('ZADD', 'expiry', 0, path)
  end
  return 'done'
end

function operations.annotate(_, path, previous_etag, etag, state, setup, message, position, most_bytes,
                             most_bytes_of_tenant, labels)
  local tenant, id = path:match('(.-)/(.*)')
  local uid, old_etag = unpack(call('HMGET', 'session:' .. path, 'uid', 'etag'))
  if old_etag ~= previous_etag then return 'conflict' end
  local growth = setup ~= '' and #setup - call('HSTRLEN', 'session:' .. path, 'setup') or 0
  if message ~= '' then growth = growth + #message - #call('LINDEX', 'messages:' .. uid, position) end
  local refused = refusal(uid, tenant, growth, most_bytes, most_bytes_of_tenant, 0)
  if refused then return refused end
  list(uid, tenant, id, state, labels)
  set_size(uid, tenant, etag, size_of(uid) + growth)
  call('HSET', 'session:' .. path, 'etag', etag, 'state', state)
  if setup ~= '' then call('HSET', 'session:' .. path, 'setup', setup) end
  if message ~= '' then call('LSET', 'messages:' .. uid, position, message) end
  return 'done'
end

function operations.start_turn(_, path, etag, run_id, request_id, request, progress, most_bytes_of_tenant, ttl)
  if not may_change(path, etag) or (request == '' and running_request_id(path) ~= request_id) then return 'conflict' end
  if request ~= '' then
    local others = stored_bytes(path:match('[^/]*')) - detached_size(path)
    if others + #request + #progress > tonumber(most_bytes_of_tenant) then return 'tenant_bytes_reached' end
    end_detached(path)
    call('HSET', 'detached:' .. path, 'request_id', request_id, 'request', request)
    call('SADD', 'running', path)
    set_detached_size(path, #request)
    set_ttl(path, ttl)
  end
  call('HSET', 'detached:' .. path, 'run_id', run_id)
  set_progress(path, progress)
  return 'done'
end

local function replace_steps(path, start, steps)
  local replaced = total_length(call('LRANGE', 'steps:' .. path, start, -1))
  set_detached_size(path, detached_size(path) + total_length(steps) - replaced)
  if start == '0' then call('UNLINK', 'steps:' .. path) else call('LTRIM', 'steps:' .. path, 0, start - 1) end
  if #steps > 0 then call('RPUSH', 'steps:' .. path, unpack(steps)) end
end

local function fail_detached(path, request_id, progress)
  end_detached(path)
  call('HSET', 'detached:' .. path, 'request_id', request_id)
  set_progress(path, progress)
end

function operations.log_turns(items)
  local applied, at = {}, 1
  while at <= #items do
    local path, run_id, progress, start, has_failed, count = unpack(items, at, at + 5)
    local is_owner = call('HGET', 'detached:' .. path, 'run_id') == run_id
    if is_owner and has_failed == '1' then
      fail_detached(path, running_request_id(path), progress)
    elseif is_owner then
      set_progress(path, progress)
      replace_steps(path, start, { unpack(items, at + 6, at + 5 + count) })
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

function operations.abandoned_turns(_, limit)
  local found = {}
  for _, path in ipairs(call('SRANDMEMBER', 'running', SCAN_LIMIT)) do
    if #found < tonumber(limit) and not is_leased(path) then table.insert(found, { path, running_request_id(path) }) end
  end
  return found
end

function operations.acquire(_, path, milliseconds, start, max_bytes, request_id, detach)
  local running = running_request_id(path)
  if is_anothers(path) or (running and not (detach == '1' and running == request_id)) then return false end
  if is_overdue(path) and not running then remove(path) end
  call('DEL', 'lease:' .. path)
  call('HSET', 'lease:' .. path, 'holder', holder)
  if request_id then call('HSET', 'lease:' .. path, 'request_id', request_id) end
  call('PEXPIRE', 'lease:' .. path, milliseconds)
  return { operations.read(nil, path, start, math.huge, max_bytes, request_id or ''), stored_bytes(path:match('[^/]*')) }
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
if version and version ~= FORMAT_VERSION then
  local is_older = tonumber(version) < tonumber(FORMAT_VERSION)
  if is_older and ARGV[1] == 'is_outdated' then return { FORMAT_VERSION, 1 } end
  if not (is_older and ARGV[1] == 'migrate') then return { version, false } end
end

-- ARGV[3] counts the single arguments. The rest is a list, which may be too long to unpack.
local last_single, items = 3 + ARGV[3], {}
for index = last_single + 1, #ARGV do table.insert(items, ARGV[index]) end
local result = operations[ARGV[1]](items, unpack(ARGV, 4, last_single))
for digest in pairs(unused_images) do
  call('HDEL', 'images', digest)
  call('UNLINK', 'image:' .. digest)
end
return { FORMAT_VERSION, result or false }
